"""Block masks for the benchmarks, and checked runs of attention under them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.reference import Floats
from splitcore._bench.shapes import Adjust, Qkv, Shape, rotating
from splitcore._bench.timing import Run
from splitcore._bench.workload import OURS

_MOST_MASKS = 10


@dataclass(frozen=True, kw_only=True)
class MaskedShape(Shape):
    """A shape whose float64 checks use any mask. `sees(queries)` is boolean [queries, keys]."""

    sees: Callable[[Array], Array]

    def visible(self, sequence: int, queries: Array) -> Array:
        return self.sees(queries)


@dataclass(frozen=True)
class BlockMasks:
    """Block masks of equal density for one sequence, each as boolean [heads, rows, columns].

    A run takes them in turn. `attention` plans each call that has blocks, so planning is timed too.
    """

    shape: Shape
    size: int
    arrays: list[Array]

    @classmethod
    def random(cls, shape: Shape, size: int, one_in: int, heads: int) -> "BlockMasks":
        """Returns masks that keep one in `one_in` blocks of each row, at random places.

        No two masks share a block, so a run never finds its keys in the cache from the run before.
        """
        grid = (heads, -(-shape.q_lens[0] // size), -(-shape.kv_lens[0] // size))
        owners = np.resize(np.arange(one_in, dtype=np.uint8), grid)
        owners = np.random.default_rng(0).permuted(owners, axis=-1)
        return cls(shape, size, [owners == index for index in range(min(one_in, _MOST_MASKS))])

    @classmethod
    def uneven(cls, shape: Shape, size: int) -> "BlockMasks":
        """Returns masks whose rows keep from one block to all, most of them few and a tenth in all.

        Each head's rows are sorted by density, which is the worst order for even cuts.
        """
        rows, columns = -(-shape.q_lens[0] // size), -(-shape.kv_lens[0] // size)
        counts = np.maximum(np.rint(columns * np.linspace(0, 1, rows) ** 10), 1)
        kept = np.broadcast_to(np.arange(columns) < counts[:, None], (shape.q_heads, rows, columns))
        rng = np.random.default_rng(0)
        return cls(shape, size, [rng.permuted(kept, axis=-1) for _ in range(2)])

    @property
    def density(self) -> float:
        return float(self.arrays[0].mean())

    def masks(self) -> list[sc.Mask]:
        return [sc.Mask(blocks=blocks, block_size=self.size) for blocks in self.arrays]

    def visible(self, queries: Array) -> Array:
        """Returns the first mask for these queries, as boolean [q_heads, queries, keys]."""
        rows = self.arrays[0][:, queries // self.size]
        keys = rows.repeat(self.size, axis=-1)[..., : self.shape.kv_lens[0]]
        return keys.repeat(self.shape.q_heads // len(keys), axis=0)

    def hiding(self) -> Adjust:
        """Returns the function with which `Shape.check` applies the first mask."""

        def hide(scores: Floats, heads: slice, queries: Array) -> Floats:
            return np.where(self.visible(queries)[heads], scores, -np.inf)

        return hide

    def checked_run(self, data: Qkv) -> Run:
        """Returns a run of our call under each mask in turn, after checking its first result."""
        run = rotating(lambda mask: sc.attention(*data, mask=mask), [[m] for m in self.masks()])
        self.shape.check(OURS, data, run(), self.hiding())
        return run
