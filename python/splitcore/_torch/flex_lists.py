"""Reads the lists of partial and full blocks in FlexAttention's `BlockMask`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from splitcore._torch.flex_mask_mod import Booleans

# The `BLOCK_SIZE` with which PyTorch marks a mask that has one block, and fits any lengths.
_ANY_LENGTHS = (1 << 30, 1 << 30)
# Longer sides of a block are cut, so that one block's mask stays small. A side is left whole if it
# has no divisor in this range.
_CUT_SIDES = range(512, 31, -1)


class BlockLists(NamedTuple):
    """Which blocks are partial and which are full, as [batch or 1, heads or 1, rows, columns]."""

    partial: Booleans
    full: Booleans
    block_size: tuple[int, int]


def read_lists(block_mask: BlockMask, shape: tuple[int, int, int, int]) -> BlockLists:
    """Returns the lists for scores of `shape`, which is [batch, heads, queries, keys].

    The blocks may be smaller than those of `block_mask`. A block that is in both lists counts as
    partial. Raises `ValueError` or `TypeError` if the lists do not fit the scores.
    """
    lengths, sides = shape[2:], tuple(block_mask.BLOCK_SIZE)
    if len(sides) != 2 or any(type(side) is not int or side < 1 for side in sides):
        raise ValueError(f"BLOCK_SIZE is {sides}; expected two positive integers")
    if sides != _ANY_LENGTHS and tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(f"seq_lengths is {block_mask.seq_lengths}; expected {lengths}")
    rows, columns = (-(-length // side) for length, side in zip(lengths, sides, strict=True))
    grid = (*shape[:2], rows, columns)
    partial = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, grid)
    if block_mask.full_kv_num_blocks is None:
        full = np.zeros_like(partial)
    else:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, grid) & ~partial
        partial = np.broadcast_to(partial, full.shape)

    size = _cut_side(sides[0], lengths[0]), _cut_side(sides[1], lengths[1])
    for axis, side, cut, length in zip((2, 3), sides, size, lengths, strict=True):
        if cut < min(side, length):
            uncut = np.arange(0, length, cut) // side
            partial, full = partial.take(uncut, axis), full.take(uncut, axis)
    return BlockLists(partial, full, size)


def _listed(counts: Any, indices: Any, grid: tuple[int, int, int, int]) -> Booleans:
    """Returns which blocks of `grid` are among the first `counts` of their row's `indices`."""
    batch, heads, rows, columns = grid
    counts, indices = _integers(counts), _integers(indices)
    if counts.ndim < 3 and counts.size == counts.shape[-1]:  # One matrix, with no other axes.
        counts, indices = counts.reshape(1, 1, -1), indices.reshape(1, 1, *indices.shape[-2:])
    if (
        counts.ndim != 3
        or counts.shape != indices.shape[:-1]
        or counts.shape[0] not in (1, batch)
        or counts.shape[1] not in (1, heads)
        or counts.shape[2] < rows
    ):
        raise ValueError(f"the lists have shape {indices.shape}; expected lists for {grid} blocks")
    counts = counts[:, :, :rows]
    longest = counts.max()
    if longest > indices.shape[-1]:
        raise ValueError(f"a row lists {longest} blocks; expected at most {indices.shape[-1]}")
    in_use = np.nonzero(np.arange(longest) < counts[..., None])
    listed_columns = indices[in_use]
    if listed_columns.size and not 0 <= listed_columns.min() <= listed_columns.max() < columns:
        raise ValueError(f"a listed block is out of range; expected 0 to {columns - 1}")
    listed = np.zeros((*counts.shape, columns), np.bool_)
    listed[(*in_use[:3], listed_columns)] = True
    return listed


def _integers(x: Any) -> NDArray[Any]:
    is_plain = type(x) is Tensor and x.is_cpu and x.ndim > 0
    if not is_plain or x.dtype not in (torch.int32, torch.int64):
        raise TypeError("a list of blocks has the wrong type; expected integers on the CPU")
    return np.asarray(x.numpy())


def _cut_side(side: int, length: int) -> int:
    """Returns a side for our blocks, such that each lies inside one block of the given side."""
    if side >= length:
        return min(length, _CUT_SIDES[0])
    if side <= _CUT_SIDES[0]:
        return side
    return next((cut for cut in _CUT_SIDES if side % cut == 0), side)
