"""Each rank trades its tokens of every head for every token of some heads, and back."""

from itertools import groupby
from typing import Any

import torch

from splitcore._arrays import Array
from splitcore._attention import attention
from splitcore._distributed.call import HEADS, TOKENS, Layout, Result, SharedCall, run_over_shares
from splitcore._distributed.placement import Order, Placement, consecutive_runs, even_lengths, part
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
    """The same as `ring_attention`, but each rank works on every token of some query heads.

    Head counts need not divide by the number of ranks.
    """
    options = {"scale": scale, "mask": mask, "softcap": softcap, "sinks": sinks}
    return run_over_shares(
        "ulysses_attention", _ulysses, group, (q, k, v), order, layout, return_lse, options
    )


def _ulysses(call: SharedCall) -> Result:
    ranks, heads = call.ranks, call.q.shape[HEADS]
    q_heads = consecutive_runs(even_lengths(heads, ranks.count))
    out, lse = _attend_own_heads(call, q_heads)
    if call.return_lse:  # Otherwise nothing reads it.
        lse = _to_tokens(ranks, lse, call.queries, q_heads)
    return _to_tokens(ranks, out, call.queries, q_heads), lse


def _attend_own_heads(call: SharedCall, q_heads: list[range]) -> Result:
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
            part(q, HEADS, heads, own.start),
            part(k, HEADS, kv, own_kv.start),
            part(v, HEADS, kv, own_kv.start),
            mask=call.mask,
            scale=call.scale,
            softcap=call.softcap,
            sinks=None if call.sinks is None else part(call.sinks, 0, heads),
            return_lse=True,
            out=part(out, HEADS, heads, own.start),
        )
        part(lse, HEADS, heads, own.start).copy_(some_lse)
    return out, lse


def _equal_groups(q_heads: range, kv_heads: range, group: int) -> list[tuple[range, range]]:
    """Query and KV heads for each call: a rank may hold only part of its first and last group."""

    def readers(first: int, last: int) -> range:
        return range(max(q_heads.start, first * group), min(q_heads.stop, (last + 1) * group))

    alike = [list(heads) for _, heads in groupby(kv_heads, lambda head: len(readers(head, head)))]
    return [(readers(heads[0], heads[-1]), range(heads[0], heads[-1] + 1)) for heads in alike]


def _to_heads(
    ranks: Ranks, share: torch.Tensor, tokens: Placement, heads: list[range]
) -> torch.Tensor:
    """Every token of this rank's heads, in order."""
    whole = share.new_empty((len(share), len(heads[ranks.own]), tokens.total, share.shape[-1]))
    ranks.exchange(_head_views(share, tokens, heads), tokens.sequence_views(whole, TOKENS))
    return whole


def _to_tokens(
    ranks: Ranks, whole: torch.Tensor, tokens: Placement, heads: list[range]
) -> torch.Tensor:
    """This rank's share of every head."""
    shape = (len(whole), heads[-1].stop, tokens.lengths[ranks.own], *whole.shape[TOKENS + 1 :])
    share = whole.new_empty(shape)
    ranks.exchange(tokens.sequence_views(whole, TOKENS), _head_views(share, tokens, heads))
    return share


def _head_views(
    share: torch.Tensor, tokens: Placement, heads: list[range]
) -> list[list[torch.Tensor]]:
    return [tokens.share_views(part(share, HEADS, each), TOKENS) for each in heads]
