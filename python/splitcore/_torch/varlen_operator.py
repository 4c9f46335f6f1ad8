"""The operator behind `varlen_attn`. It counts a served call each time that it runs."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from splitcore._backward import Gradients
from splitcore._call import Compute
from splitcore._mask import Mask
from splitcore._numbers import integers
from splitcore._torch.define_attention import Results, define_attention
from splitcore._torch.packed import (
    Sequences,
    attend_packed,
    packed_gradients,
    read_both_totals,
    read_totals,
)
from splitcore._torch.patch_options import exact_in_training
from splitcore._torch.saved_call import Options
from splitcore._torch.stats import count_call


def _read_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor,
    seqused_k: Tensor | None,
    page_table: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float | None,
    compute: Compute,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor, Sequences, Sequences, Options]:
    """Converts the operator's arguments to those of `attend_packed` that come after q."""
    if page_table is not None and seqused_k is not None:  # `cu_seq_k` then says nothing.
        queries = read_totals(cu_seq_q, "cu_seq_q", len(q))
        keys = Sequences(slice(None), _read_used(seqused_k, queries))
    else:
        queries, keys = read_both_totals(q, k, cu_seq_q, cu_seq_k, "cu_seq", page_table is not None)
        if seqused_k is not None and (used := _read_used(seqused_k, queries)) != keys.lens:
            k, v, page_table = _as_pages(k[keys.tokens], v[keys.tokens], keys.lens, used)
            keys = Sequences(slice(None), used)
    options = {
        "page_table": page_table,
        "mask": Mask(left, right),
        "scale": scale,
        "compute": exact_in_training(compute),
        "batch_invariant": batch_invariant,
    }
    return k, v, queries, keys, options


def _read_used(seqused_k: Tensor, queries: Sequences) -> list[int]:
    used = integers(seqused_k, "seqused_k")
    if len(used) != len(queries.lens):
        raise ValueError(
            f"seqused_k has {len(used)} entries; expected {len(queries.lens)}, one per sequence"
        )
    if used and min(used) < 0:
        raise ValueError(f"seqused_k holds {min(used)}; expected lengths of 0 or more")
    return used


def _as_pages(
    k: Tensor, v: Tensor, slots: list[int], used: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """Views a packed cache as pools of pages, and returns them with their page table.

    Sequence b has `slots[b]` slots, of which the first `used[b]` hold keys. The "thd" layout allows
    no gaps between sequences, but a page table does. The page size is the largest with which every
    sequence begins a page.
    """
    for sequence, (capacity, length) in enumerate(zip(slots, used, strict=True)):
        if length > capacity:
            raise ValueError(
                f"seqused_k[{sequence}] is {length}; expected at most the {capacity} keys that "
                "cu_seq_k gives that sequence"
            )
    page_size = math.gcd(*slots)
    first_pages = torch.tensor([0, *accumulate(slots[:-1])], device="cpu") // page_size
    table = first_pages[:, None] + torch.arange(max(used) // page_size + 1, device="cpu")
    pool = len(k) // page_size, page_size
    return k.unflatten(0, pool), v.unflatten(0, pool), table


def _attend(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    results = attend_packed(q, *_read_call(q, *rest))
    count_call(None)
    return results


def _gradients(results: Results, wanted: list[str], q: Tensor, *rest: Any) -> Gradients:
    return packed_gradients(results, wanted, q, *_read_call(q, *rest))


varlen_operator = define_attention(
    "_varlen_attn",
    (
        "Tensor cu_seq_q",
        "Tensor? cu_seq_k",
        "Tensor? seqused_k",
        "Tensor? page_table",
        "SymInt? left",
        "SymInt? right",
        "float? scale",
        "str compute",
        "bool batch_invariant",
    ),
    _attend,
    _gradients,
)
