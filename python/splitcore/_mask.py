from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from splitcore import _native
from splitcore._arrays import Array, borrow, on_cpu, without_repeats_index
from splitcore._numbers import integer, integers

Align = Literal["bottom_right", "top_left"]
PerSequence = int | Sequence[int]


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query sees. The default mask hides nothing.

    In a sequence of q queries and k keys, query i has the position p = i + offset, plus k - q when
    `align` is "bottom_right". It sees key j if p - left <= j <= p + right, or if j < prefix, unless
    `tree`, `keep` or `blocks` is false there. `left`, `right`, `offset` and `prefix` each take one
    value, or one for each sequence.

    Attributes:
        left, right: how many keys a query sees before and after its own position. None sets no
            limit, and either may be negative.
        align: "bottom_right" puts the last query at the last key, and "top_left" puts the first
            query at the first key.
        offset: added to every query's position.
        prefix: the number of leading keys that every query sees, whatever `left` and `right` are.
        tree: which of the last q keys each query sees, as in speculative decoding. It is boolean
            [batch or 1, q, q] for the longest q.
        keep: a dense boolean mask that broadcasts to [batch, q_heads, queries, keys].
        blocks: one boolean for each block of `block_size` queries and keys. It broadcasts to
            [batch, q_heads or kv_heads, rows, columns]. A hidden block costs nothing.
        block_size: the queries and keys in a block, as one integer or as a pair. Any size gives
            the right result, and multiples of 16 are fast on the CPU.
    """

    left: PerSequence | None = None
    right: PerSequence | None = None
    align: Align = "bottom_right"
    offset: PerSequence = 0
    prefix: PerSequence = 0
    tree: Array | None = None
    keep: Array | None = None
    blocks: Array | None = None
    block_size: int | tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if self.align not in ("bottom_right", "top_left"):
            raise ValueError(f"align is {self.align!r}; expected 'bottom_right' or 'top_left'")
        for field in ("left", "right", "offset", "prefix"):
            value = getattr(self, field)
            # Convert to an int or a tuple of ints. Skipping the defaults saves time when a mask
            # is made for each call.
            if value is not getattr(Mask, field):
                name = f"mask.{field}"
                is_one = not isinstance(value, Sequence) and getattr(value, "ndim", 0) == 0
                plain = integer(value, name) if is_one else tuple(integers(value, name))
                object.__setattr__(self, field, plain)
        if self.block_size is not None:
            object.__setattr__(
                self, "block_size", as_block_size(self.block_size, "mask.block_size")
            )

    @classmethod
    def causal(cls, align: Align = "bottom_right") -> "Mask":
        """Returns the mask in which each query sees the keys up to its own position."""
        return cls(right=0, align=align)

    @classmethod
    def window(
        cls, left: PerSequence | None, right: PerSequence | None = 0, align: Align = "bottom_right"
    ) -> "Mask":
        """Returns a sliding window. A model's "window of W" is left = W - 1."""
        return cls(left=left, right=right, align=align)


@dataclass(frozen=True, eq=False)
class PartialBlockMask(Mask):
    """A block mask whose kept blocks may each have a mask of their own, as FlexAttention's do.

    It is private, and only `attention` on the CPU takes it.

    Attributes:
        partial_index: int32 [batch or 1, q_heads or 1, rows, columns], with each block's index in
            `partial_masks`, or -1 if the block has no mask.
        partial_masks: boolean [any number, a block's queries, a block's keys].
    """

    partial_index: Array | None = None
    partial_masks: Array | None = None


def as_block_size(value: Any, name: str) -> int | tuple[int, int]:
    """Converts a block size of any library's integers to an int or a pair of ints."""
    if not isinstance(value, list | tuple) and getattr(value, "ndim", 0) == 0:
        return integer(value, name)
    sizes = integers(value, name)
    if len(sizes) != 2:
        raise ValueError(f"{name} is {sizes}; expected one integer, or a pair (queries, keys)")
    return sizes[0], sizes[1]


def as_block_pair(size: int | tuple[int, int]) -> tuple[int, int]:
    """Returns the queries and the keys in a block, given a result of `as_block_size`."""
    return (size, size) if isinstance(size, int) else size


def with_own_blocks(mask: Mask) -> Mask:
    """Returns the mask with a NumPy copy of its blocks, which must have been checked."""
    blocks = on_cpu(mask.blocks)
    view = np.asarray(blocks) if isinstance(blocks, np.ndarray) else np.from_dlpack(blocks)
    copy = np.array(view[without_repeats_index(view.strides)])
    return replace(mask, blocks=np.broadcast_to(copy, view.shape))


def borrow_mask(mask: Mask) -> _native.Mask:
    if not isinstance(mask, Mask):
        raise TypeError(
            f"mask is a {type(mask).__name__}; expected a splitcore.Mask "
            "(give a boolean array as Mask(keep=...), and an additive one as bias=...)"
        )
    return _native.Mask(
        mask.left,
        mask.right,
        mask.align == "top_left",
        mask.offset,
        mask.prefix,
        None if mask.tree is None else borrow(mask.tree, "mask.tree"),
        None if mask.keep is None else borrow(mask.keep, "mask.keep"),
        None if mask.blocks is None else borrow(on_cpu(mask.blocks), "mask.blocks"),
        None if mask.block_size is None else as_block_pair(mask.block_size),
        _borrow_partial_blocks(mask) if isinstance(mask, PartialBlockMask) else None,
    )


def _borrow_partial_blocks(mask: PartialBlockMask) -> tuple[object, object]:
    return borrow(mask.partial_index, "partial_index"), borrow(mask.partial_masks, "partial_masks")
