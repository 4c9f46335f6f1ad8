"""Ulysses attention: the ranks divide the heads between them during the call.

Each rank trades its own tokens of every head for every token of some heads, runs attention on
those heads, and trades the result back.
"""

from itertools import groupby
from typing import Any

import torch

from splitcore._arrays import Array
from splitcore._attention import attention
from splitcore._distributed.call import HEADS, TOKENS, Layout, Result, ShardedCall, run_over_shares
from splitcore._distributed.placement import (
    Order,
    Placement,
    consecutive_runs,
    even_lengths,
    slice_of,
)
from splitcore._distributed.ranks import Group, Ranks
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask


@outside_graphs
def ulysses_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    group: Group = None,
    order: Order | None = None,
    layout: Layout = "bhsd",
    scale: float | None = None,
    mask: Mask | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Computes what `ring_attention` does, but each rank computes every token of some query heads.

    The arguments and the result are the same. The number of ranks need not divide the head counts.
    """
    options = {"scale": scale, "mask": mask, "softcap": softcap, "sinks": sinks}
    return run_over_shares(
        "ulysses_attention", _ulysses, group, (q, k, v), order, layout, return_lse, options
    )


def _ulysses(call: ShardedCall) -> Result:
    ranks, heads = call.ranks, call.q.shape[HEADS]
    q_heads = consecutive_runs(even_lengths(heads, ranks.count))
    out, lse = _attend_own_heads(call, q_heads)
    if call.return_lse:  # An lse that is not returned need not be traded back.
        lse = _to_tokens(ranks, lse, call.queries, q_heads)
    return _to_tokens(ranks, out, call.queries, q_heads), lse


def _attend_own_heads(call: ShardedCall, q_heads: list[range]) -> Result:
    """Returns the result for every token of this rank's heads. Rank r has `q_heads[r]`."""
    ranks, group = call.ranks, call.q.shape[HEADS] // call.k.shape[HEADS]
    # A KV head whose query heads lie on several ranks goes to each of them.
    kv_heads = [
        range(heads[0] // group, heads[-1] // group + 1) if heads else range(0) for heads in q_heads
    ]
    q = _to_heads(ranks, call.q, call.queries, q_heads)
    k, v = (_to_heads(ranks, x, call.keys, kv_heads) for x in (call.k, call.v))

    own, own_kv = q_heads[ranks.own], kv_heads[ranks.own]
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    for heads, kv in _equal_groups(own, own_kv, group):
        _, some_lse = attention(
            slice_of(q, HEADS, heads, own.start),
            slice_of(k, HEADS, kv, own_kv.start),
            slice_of(v, HEADS, kv, own_kv.start),
            mask=call.mask,
            scale=call.scale,
            softcap=call.softcap,
            sinks=None if call.sinks is None else slice_of(call.sinks, 0, heads),
            return_lse=True,
            out=slice_of(out, HEADS, heads, own.start),
        )
        slice_of(lse, HEADS, heads, own.start).copy_(some_lse)
    return out, lse


def _equal_groups(q_heads: range, kv_heads: range, group: int) -> list[tuple[range, range]]:
    """Divides a rank's heads between attention calls, as a (query heads, KV heads) pair for each.

    One call needs the same number of query heads for each KV head, but a rank may hold only some of
    the query heads of its first and last KV head.
    """

    def readers(first: int, last: int) -> range:
        return range(max(q_heads.start, first * group), min(q_heads.stop, (last + 1) * group))

    alike = [list(heads) for _, heads in groupby(kv_heads, lambda head: len(readers(head, head)))]
    return [(readers(heads[0], heads[-1]), range(heads[0], heads[-1] + 1)) for heads in alike]


def _to_heads(
    ranks: Ranks, share: torch.Tensor, tokens: Placement, heads: list[range]
) -> torch.Tensor:
    """Trades this rank's tokens of every head for every token of its own heads, in order."""
    whole = share.new_empty((len(share), len(heads[ranks.own]), tokens.total, share.shape[-1]))
    ranks.exchange(_head_views(share, tokens, heads), tokens.sequence_views(whole, TOKENS))
    return whole


def _to_tokens(
    ranks: Ranks, whole: torch.Tensor, tokens: Placement, heads: list[range]
) -> torch.Tensor:
    """Undoes `_to_heads`: returns this rank's tokens of every head."""
    shape = (len(whole), heads[-1].stop, tokens.lengths[ranks.own], *whole.shape[TOKENS + 1 :])
    share = whole.new_empty(shape)
    ranks.exchange(tokens.sequence_views(whole, TOKENS), _head_views(share, tokens, heads))
    return share


def _head_views(
    share: torch.Tensor, tokens: Placement, heads: list[range]
) -> list[list[torch.Tensor]]:
    """Returns, for each rank, views of that rank's heads in each run of this rank's share."""
    return [tokens.share_views(slice_of(share, HEADS, each), TOKENS) for each in heads]
