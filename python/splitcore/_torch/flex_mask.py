"""Converts FlexAttention's `BlockMask` to a `Mask`.

The lists say which blocks are hidden and which are full, and `mask_mod` gives the masks of the
partial ones. That is the meaning of compiled FlexAttention. Eager FlexAttention ignores the lists,
which gives the same result whenever they agree with `mask_mod`.

Lists that sequences or heads share are ambiguous if `mask_mod` tells those sequences or heads
apart. They may be a pattern written for all of them, or `create_block_mask` may have looked only at
the first. Such lists are accepted only if both meanings give the same result.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask

from splitcore._mask import Mask, PartialBlockMask
from splitcore._torch.flex_lists import read_lists
from splitcore._torch.flex_mask_mod import Booleans, MaskMod

# The `mask_mod` that slicing leaves in later versions of PyTorch. The caller must replace it.
_SLICED_MASK_MOD = getattr(pytorch, "_sliced_mask_mod_error", None)

# What a block has in place of an index into the partial masks. `PartialBlockMask` takes `_FULL`.
_FULL, _HIDDEN = -1, -2


def convert_block_mask(block_mask: BlockMask, shape: tuple[int, int, int, int]) -> Mask | None:
    """Returns the mask for scores of `shape`, or None if it hides nothing.

    `shape` is [batch, heads, queries, keys]. Nothing is kept between calls, because the tensors
    that `mask_mod` captures may change. Raises if the lists or `mask_mod` are unfit.
    """
    if block_mask.mask_mod is _SLICED_MASK_MOD:
        raise ValueError("block_mask is a slice; expected it to be given a new mask_mod")
    partial, full, block_size = read_lists(block_mask, shape)
    if block_mask.mask_mod is pytorch.noop_mask:
        return _whole_blocks(partial | full, block_size)

    mask_mod = MaskMod(block_mask.mask_mod, shape[2:], block_size)
    own = _distinct_batch_and_heads(mask_mod, partial, shape)
    if own[0] > partial.shape[0] or own[1] > partial.shape[1]:
        _check_shared_lists(mask_mod, partial, full, own)

    unread = tuple(axis for axis in (0, 1) if own[axis] == 1)
    wanted = np.broadcast_to(partial.any(unread, keepdims=True), (*own, *partial.shape[2:]))
    index, masks = _evaluate(mask_mod, wanted)
    blocks = full | (partial & (index != _HIDDEN))
    if not masks:
        return _whole_blocks(blocks, block_size)
    return PartialBlockMask(
        blocks=torch.from_numpy(blocks),
        block_size=block_size,
        partial_index=torch.from_numpy(np.where(partial & blocks, index, np.int32(_FULL))),
        partial_masks=torch.from_numpy(np.concatenate(masks)),
    )


def _whole_blocks(blocks: Booleans, block_size: tuple[int, int]) -> Mask | None:
    return None if blocks.all() else Mask(blocks=torch.from_numpy(blocks), block_size=block_size)


def _distinct_batch_and_heads(
    mask_mod: MaskMod, partial: Booleans, shape: tuple[int, int, int, int]
) -> tuple[int, int]:
    """Returns the batch size and the number of heads, with 1 for each that `mask_mod` ignores."""
    batch, heads = shape[:2]
    if batch == heads == 1:
        return 1, 1
    first_partial = [int(each) for each in np.unravel_index(partial.argmax(), partial.shape)]
    reads_batch, reads_head = mask_mod.reads_batch_and_head(first_partial)
    return batch if reads_batch else 1, heads if reads_head else 1


def _check_shared_lists(
    mask_mod: MaskMod, partial: Booleans, full: Booleans, own: tuple[int, int]
) -> None:
    """Raises unless `mask_mod` is true in all of each full block, and false in each hidden one.

    `own` is the number of sequences and of heads that `mask_mod` tells apart. Each is checked.
    """
    grid = np.broadcast_shapes(partial.shape, (*own, 1, 1))
    full = np.broadcast_to(full, grid)
    for places, masks in mask_mod.evaluate(np.broadcast_to(~partial, grid)):
        differs = np.where(full[places], ~masks.all((1, 2)), masks.any((1, 2)))
        if differs.any():
            b, h = (axis[differs.argmax()] for axis in places[:2])
            raise ValueError(
                f"sequences or heads share lists that disagree with mask_mod at b = {b}, h = {h}; "
                "expected lists for each, as create_block_mask makes when it is given B and H"
            )


def _evaluate(mask_mod: MaskMod, wanted: Booleans) -> tuple[NDArray[np.int32], list[Booleans]]:
    """Returns each wanted block's index into the masks, and the masks, in chunks.

    A block that turns out to be full or hidden keeps no mask. Otherwise a `BlockMask` that lists
    all of its blocks as partial would take as much memory as a dense mask.
    """
    index = np.full(wanted.shape, _HIDDEN, np.int32)
    kept: list[Booleans] = []
    count = 0
    for places, masks in mask_mod.evaluate(wanted):
        is_full = masks.all((1, 2))
        is_mixed = masks.any((1, 2)) & ~is_full
        numbers = count + is_mixed.cumsum() - 1
        index[places] = np.where(is_mixed, numbers, np.where(is_full, _FULL, _HIDDEN))
        if is_mixed.any():
            kept.append(masks[is_mixed])
            count += len(kept[-1])
    return index, kept
