"""`npu_scatter_pa_kv_cache`, which copies bits unchanged, whereas `write_kv` converts floats."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitcore._arrays import checked_tensor
from splitcore._graphs import outside_graphs
from splitcore.compat._npu.checks import (
    AtLeast,
    check_choice,
    check_shape,
    check_tensor,
    refuse_given,
)
from splitcore.compat._npu.layouts import check_rank, piece_width

# PyTorch cannot index every dtype, so tokens are copied as integers of the same size in bytes.
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@outside_graphs
def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    compress_lens: Tensor | None = None,
    compress_seq_offsets: Tensor | None = None,
    seq_lens: Tensor | None = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    """Copies token t of `key` and `value` to slot slot_mapping[t] of their caches.

    Slots are numbered through all pages, as page * block_size + slot in the page. A token with a
    negative slot is skipped. If several tokens have the same slot, the last is kept.
    """
    refuse_given(
        "because compression is not offered",
        compress_lens=compress_lens,
        compress_seq_offsets=compress_seq_offsets,
        seq_lens=seq_lens,
    )
    check_choice("cache_mode", cache_mode, ("PA_NZ", "Norm", None))
    check_rank("key", check_tensor("key", key), "TND")
    check_choice("the bytes in an element of key", key.element_size(), _INTEGERS)
    check_shape("value", check_tensor("value", value, [key.dtype]), (*key.shape[:2], AtLeast(0)))
    check_tensor("slot_mapping", slot_mapping, (torch.int32, torch.int64))
    check_shape("slot_mapping", slot_mapping, (len(key),))
    for name, tensor in (("key", key), ("value", value), ("slot_mapping", slot_mapping)):
        checked_tensor(tensor, name)
    k_slots = _by_slot("key_cache", key_cache, key, cache_mode == "PA_NZ")
    v_slots = _by_slot("value_cache", value_cache, value, cache_mode == "PA_NZ")
    pages, block_size = k_slots.shape[:2]
    check_choice("value_cache's (pages, block_size)", (*v_slots.shape[:2],), [(pages, block_size)])

    slots, kept = _last_writes(slot_mapping)
    if len(slots) > 0 and (last := int(slots[-1])) >= pages * block_size:
        raise ValueError(
            f"slot_mapping holds {last}; expected less than the cache's {pages * block_size} slots"
        )
    bits = _INTEGERS[key.element_size()]
    places = torch.from_numpy(slots // block_size), torch.from_numpy(slots % block_size)
    # Read K and V before writing either cache, in case the tokens are views of a cache.
    k_rows, v_rows = (tokens.view(bits).index_select(0, kept) for tokens in (key, value))
    for cache, rows in ((k_slots, k_rows), (v_slots, v_rows)):
        cache.view(bits)[places] = rows.reshape(len(slots), *cache.shape[2:])


def _last_writes(slot_mapping: Tensor) -> tuple[NDArray[np.int64], Tensor]:
    """Returns the slots to write, in rising order, and the index of the last token for each.

    Repeated slots must be removed, because PyTorch leaves an indexed write with repeated indices
    undefined: its threads may mix the rows.
    """
    backwards = np.array(slot_mapping.tolist()[::-1], np.int64)
    slots, from_the_end = np.unique(backwards, return_index=True)
    written = slots >= 0
    return slots[written], torch.from_numpy(len(backwards) - 1 - from_the_end[written])


def _by_slot(name: str, cache: Tensor, tokens: Tensor, may_have_pieces: bool) -> Tensor:
    """Checks a cache, and views it as [pages, slots, ...] with a token's elements in order.

    `may_have_pieces` allows the NZ format, which stores each token in pieces of 32 bytes.
    """
    checked_tensor(check_tensor(name, cache, [tokens.dtype]), name)
    _, heads, width = tokens.shape
    piece, any_size = piece_width(cache), AtLeast(0)
    in_pieces: list[tuple[int | AtLeast, ...]] = []
    if may_have_pieces and heads * width % piece == 0:
        in_pieces.append((any_size, heads * width // piece, any_size, piece))
    if may_have_pieces and width % piece == 0:
        in_pieces.append((any_size, heads, width // piece, any_size, piece))
    check_shape(name, cache, *in_pieces, (any_size, any_size, heads, width))
    return cache.movedim(-2, 1) if tuple(cache.shape) in in_pieces else cache
