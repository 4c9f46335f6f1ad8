"""Evaluates FlexAttention's `mask_mod` on chosen blocks of the score matrix, with no compiler.

A `mask_mod(b, h, q_idx, kv_idx)` is written for four scalar tensors. It runs under `vmap`, as it
does in PyTorch, because arrays of indices would change the meaning of code such as `table[b][q]`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

Booleans = NDArray[np.bool_]
# Blocks of the score matrix, as four arrays: their sequences, heads, rows and columns.
Places = tuple[NDArray[np.intp], ...]

# The most query-key pairs in one call of `mask_mod`. Each int64 temporary then takes 8 MiB.
_PAIRS_PER_CHUNK = 1 << 20

_FACTORIES = (Tensor.new_ones, Tensor.new_zeros, Tensor.new_full)


@dataclass(frozen=True)
class MaskMod:
    """A `mask_mod` for a score matrix of `lengths` (queries, keys), in blocks of `block_size`."""

    function: Callable[..., Tensor]
    lengths: tuple[int, int]
    block_size: tuple[int, int]

    def reads_batch_and_head(self, place: Sequence[int]) -> tuple[bool, bool]:
        """Returns whether the result is computed from b, and whether from h.

        One pair of the block at `place` is enough to tell, because `vmap` follows the operations
        and not the values. It gives a stride of 0 to an axis that the result does not come from.
        """
        b, h, row, column = place
        indices = [b, b], [h, h], row * self.block_size[0], column * self.block_size[1]
        over_heads = torch.vmap(self.function, (None, 0, None, None))
        over_both = torch.vmap(over_heads, (0, None, None, None))
        result = _call(over_both, [np.array(each, np.int64) for each in indices], (2, 2))
        return result.stride(0) != 0, result.stride(1) != 0

    def evaluate(self, wanted: Booleans) -> Iterator[tuple[Places, Booleans]]:
        """Yields the `wanted` blocks in chunks, each with its masks as [blocks, queries, keys].

        `wanted` is [batch, heads, rows, columns]. A block that passes the end of a sequence repeats
        the last query or key, so `mask_mod` gets no index that is out of range.
        """
        over_keys = torch.vmap(self.function, (None, None, None, 0))
        over_blocks = torch.vmap(torch.vmap(over_keys, (None, None, 0, None)))
        blocks_per_chunk = max(_PAIRS_PER_CHUNK // (self.block_size[0] * self.block_size[1]), 1)
        numbers = np.flatnonzero(wanted)
        for first in range(0, len(numbers), blocks_per_chunk):
            chunk = np.unravel_index(numbers[first : first + blocks_per_chunk], wanted.shape)
            b, h, *corner = chunk
            tokens = [
                np.minimum(blocks[:, None] * size + np.arange(size), length - 1)
                for blocks, size, length in zip(corner, self.block_size, self.lengths, strict=True)
            ]
            masks = _call(over_blocks, [b.copy(), h.copy(), *tokens], (len(b), *self.block_size))
            yield chunk, masks.contiguous().numpy()


def _call(
    function: Callable[..., Tensor], indices: Sequence[NDArray[Any]], shape: tuple[int, ...]
) -> Tensor:
    """Calls a vectorised `mask_mod`, and checks that it gave one boolean for each pair."""
    arguments = [torch.from_numpy(each) for each in indices]
    with torch.no_grad(), torch.autocast("cpu", enabled=False), _ScalarIndices():
        result = function(*arguments)
    is_plain = type(result) is Tensor and result.is_cpu
    if not is_plain or result.dtype is not torch.bool or result.shape != shape:
        raise TypeError("mask_mod has the wrong result; expected one boolean on the CPU")
    return result


class _ScalarIndices(TorchFunctionMode):
    """Adapts two idioms of a `mask_mod` to `vmap`.

    `table[q_idx]` becomes a gather, since PyTorch would convert the scalar to a Python integer.
    `b.new_ones(())`, with which `and_masks` starts, becomes a constant. `vmap` would make one for
    each b, and the mask would then seem to depend on b.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            table, index = args
            parts = index if isinstance(index, tuple) else (index,)
            if parts and all(isinstance(x, Tensor) or type(x) is int for x in parts):
                indices = [torch.as_tensor(x, device=table.device) for x in parts]
                return torch.ops.aten.index.Tensor(table, indices)
        elif func in _FACTORIES:
            like, *others = args
            args = torch.empty((), dtype=like.dtype, device=like.device), *others
        return func(*args, **(kwargs or {}))
