"""Attention problems for the benchmarks, with their random data, work counts and float64 checks."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.reference import reference_rows, relative_error
from splitcore._bench.timing import COLD_BYTES, Run

Qkv = tuple[Array, Array, Array]
# adjust(scores, query heads, queries) returns the reference's scores with a term such as a bias.
Adjust = Callable[[Array, slice, Array], Array]

_TOLERANCES = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
# Arrays are filled by repeating this many random numbers. It is prime, so that no two rows match.
_RANDOM_COUNT = 4_000_037


@dataclass(frozen=True)
class Shape:
    """The sizes, dtype and mask of one attention problem."""

    q_lens: Sequence[int]
    kv_lens: Sequence[int]
    q_heads: int
    kv_heads: int
    width: int
    dtype: str = "float32"
    causal: bool = False
    left: int | None = None  # With `causal`, the left side of a sliding window.
    latent_width: int | None = None  # If set, V is this many leading columns of K, as in MLA.
    tokens_first: bool = False  # The arrays are "bhsd" views of "bshd" memory.
    cold: bool = False  # K and V must come from memory, as a cache does in decode.

    @property
    def v_width(self) -> int:
        return self.latent_width or self.width

    @property
    def ragged(self) -> bool:
        return len(set(self.kv_lens)) > 1

    @property
    def draft(self) -> bool:
        """Whether causal queries follow earlier keys, so that the diagonal is at bottom right."""
        return self.causal and self.q_lens[0] < self.kv_lens[0]

    @property
    def tolerance(self) -> float:
        """The largest relative error that a right result has in this dtype."""
        return _TOLERANCES[self.dtype]

    def options(self) -> dict[str, Any]:
        """Returns the keywords that `attention` needs for this shape."""
        options: dict[str, Any] = {}
        if self.causal:
            options["mask"] = sc.Mask.window(self.left)
        if self.ragged:
            options.update(q_lens=self.q_lens, kv_lens=self.kv_lens)
        return options

    def plan(self, workers: int | None = None, mask: sc.Mask | None = None) -> sc.Plan:
        """Returns the shape's plan. A `mask` replaces the shape's own."""
        return sc.plan(
            q_lens=self.q_lens,
            kv_lens=self.kv_lens,
            q_heads=self.q_heads,
            kv_heads=self.kv_heads,
            head_dim=self.width,
            v_dim=self.v_width,
            dtype=self.dtype,
            mask=mask or self.options().get("mask"),
            workers=workers,
        )

    def visible(self, sequence: int, queries: Array) -> Array:
        """Returns which keys these queries of one sequence see, as boolean [queries, keys]."""
        keys = np.arange(self.kv_lens[sequence])
        behind = queries[:, None] + (len(keys) - self.q_lens[sequence]) - keys
        if not self.causal:
            return np.ones(behind.shape, bool)
        return (behind >= 0) & (behind <= (len(keys) if self.left is None else self.left))

    def folded_bias(self) -> Array:
        """Returns the mask as a bias, for the query heads of one KV head stacked as queries."""
        bias = np.where(self.visible(0, np.arange(self.q_lens[0])), 0, -np.inf).astype(self.dtype)
        return np.tile(bias, (self.q_heads // self.kv_heads, 1))

    def operations(self) -> float:
        """Counts the floating-point operations: 2 * (width + v_width) for each visible pair."""
        pairs = 0
        for queries, keys in zip(self.q_lens, self.kv_lens, strict=True):
            seen = np.arange(keys - queries, keys) + 1 if self.causal else np.full(queries, keys)
            pairs += int(seen.clip(0, keys if self.left is None else self.left + 1).sum())
        return 2.0 * (self.width + self.v_width) * self.q_heads * pairs

    def cold_bytes(self) -> int:
        """Returns the bytes of K and V that must come from memory, which is 0 unless `cold`."""
        width = self.width if self.latent_width else 2 * self.width
        size = sum(self.kv_lens) * self.kv_heads * width * np.dtype(self.dtype).itemsize
        return size if self.cold else 0

    def make_data(self) -> list[Qkv]:
        """Returns sets of random q, k and v, as padded "bhsd" arrays.

        A cold shape gets enough sets that each has left the CPU's caches before its next turn.
        Other shapes get one.
        """
        rng = np.random.default_rng(0)
        normals = rng.standard_normal(_RANDOM_COUNT, np.float32).astype(self.dtype)

        def random(lens: Sequence[int], heads: int) -> Array:
            if self.tokens_first:
                array = aligned_zeros(
                    (len(lens), max(lens), heads, self.width), self.dtype
                ).swapaxes(1, 2)
            else:
                array = aligned_zeros((len(lens), heads, max(lens), self.width), self.dtype)
            for sequence, length in enumerate(lens):
                numbers = np.roll(normals, rng.integers(_RANDOM_COUNT))
                array[sequence, :, :length] = np.resize(numbers, (heads, length, self.width))
            return array

        sets = []
        for _ in range(math.ceil(COLD_BYTES / self.cold_bytes()) if self.cold else 1):
            k = random(self.kv_lens, self.kv_heads)
            v = k[..., : self.v_width] if self.latent_width else random(self.kv_lens, self.kv_heads)
            sets.append((random(self.q_lens, self.q_heads), k, v))
        return sets

    def unpadded(self, data: Qkv) -> list[Qkv]:
        """Returns a ragged batch as one batch for each sequence, and any other batch whole."""
        if not self.ragged:
            return [data]
        q, k, v = data
        lens = enumerate(zip(self.q_lens, self.kv_lens, strict=True))
        return [(q[[b], :, :n], k[[b], :, :m], v[[b], :, :m]) for b, (n, m) in lens]

    def error(self, data: Qkv, result: Array, adjust: Adjust | None = None) -> float:
        """Returns the largest relative error against float64 in a sample of the result.

        The sample is up to nine queries of each sequence, for its first and last KV head.
        `result[sequence]` is [heads, queries, width].
        """
        q, k, v = data
        group = self.q_heads // self.kv_heads
        errors = []
        for sequence, head in itertools.product(range(len(q)), {0, self.kv_heads - 1}):
            queries = np.unique(np.linspace(0, self.q_lens[sequence] - 1, 9).astype(int))
            heads, keys = slice(head * group, (head + 1) * group), slice(self.kv_lens[sequence])
            expected = reference_rows(
                q[sequence, heads][:, queries],
                k[sequence, head, keys],
                v[sequence, head, keys],
                self.visible(sequence, queries),
                None if adjust is None else partial(_adjusted, adjust, heads, queries),
            )
            errors.append(relative_error(result[sequence][heads][:, queries], expected))
        return float(np.max(errors))

    def check(
        self,
        contender: str,
        data: Qkv,
        result: Array,
        adjust: Adjust | None = None,
        tolerance: float | None = None,
    ) -> None:
        error = self.error(data, result, adjust)
        if not error <= (tolerance or self.tolerance):
            raise RuntimeError(f"{contender} is wrong: its error against float64 is {error:.2g}")


def _adjusted(adjust: Adjust, heads: slice, queries: Array, scores: Array) -> Array:
    return adjust(scores, heads, queries)


def aligned_zeros(shape: tuple[int, ...], dtype: str) -> Array:
    """Returns zeros that are aligned to a cache line, as PyTorch's tensors are."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def rotating(function: Callable[..., object], argument_sets: Sequence[Sequence[Any]]) -> Run:
    """Returns a run that calls `function` with the next set of arguments each time, in a cycle."""
    sets = itertools.cycle(argument_sets)
    return lambda: function(*next(sets))
