"""Which heads each rank computes in Ulysses attention, and the trades of tokens for heads."""

from itertools import groupby
from typing import NamedTuple

import torch

from splitcore._distributed.call import HEADS, TOKENS
from splitcore._distributed.placement import Placement, consecutive_runs, even_lengths, slice_of
from splitcore._distributed.ranks import Ranks


class CallHeads(NamedTuple):
    """The heads of one attention call, as slices."""

    q: slice  # Among the rank's own query heads.
    kv: slice  # Among the rank's own KV heads.
    sinks: slice  # Among all query heads.


class Heads:
    """Rank r computes the query heads `q[r]`, which read the KV heads `kv[r]`.

    A KV head whose query heads lie on several ranks belongs to each of them.
    """

    def __init__(self, q_heads: int, kv_heads: int, ranks: int) -> None:
        self._group = group = q_heads // kv_heads
        self.q = consecutive_runs(even_lengths(q_heads, ranks))
        self.kv = [range(q[0] // group, q[-1] // group + 1) if q else range(0) for q in self.q]
        self._kv_count = kv_heads

    @property
    def kv_overlap(self) -> bool:
        """Whether any KV head belongs to several ranks."""
        return sum(map(len, self.kv)) > self._kv_count

    def calls(self, rank: int) -> list[CallHeads]:
        """Divides a rank's heads between attention calls.

        One call needs the same number of query heads for each KV head, but a rank may hold only
        some of the query heads of its first and last KV head.
        """
        q, kv, group = self.q[rank], self.kv[rank], self._group

        def readers(first: int, last: int) -> range:
            return range(max(q.start, first * group), min(q.stop, (last + 1) * group))

        def of_call(heads: list[int]) -> CallHeads:
            rows = readers(heads[0], heads[-1])
            return CallHeads(
                slice(rows.start - q.start, rows.stop - q.start),
                slice(heads[0] - kv.start, heads[-1] + 1 - kv.start),
                slice(rows.start, rows.stop),
            )

        return [of_call(list(alike)) for _, alike in groupby(kv, lambda h: len(readers(h, h)))]


def to_heads(
    ranks: Ranks, share: torch.Tensor, tokens: Placement, heads: list[range]
) -> torch.Tensor:
    """Trades this rank's tokens of every head for every token of its own heads, in order."""
    whole = _resized(share, len(heads[ranks.own]), tokens.total)
    ranks.exchange(_head_views(share, tokens, heads), tokens.sequence_views(whole, TOKENS))
    return whole


def to_tokens(
    ranks: Ranks, whole: torch.Tensor, tokens: Placement, heads: list[range]
) -> torch.Tensor:
    """Undoes `to_heads`: returns this rank's tokens of every head.

    Where a head belongs to several ranks, their values are added in the order of the ranks.
    """
    length, head_count = tokens.lengths[ranks.own], max(each.stop for each in heads)
    share, outgoing = _resized(whole, head_count, length), tokens.sequence_views(whole, TOKENS)
    if sum(map(len, heads)) == head_count:
        ranks.exchange(outgoing, _head_views(share, tokens, heads))
        return share
    parts = [_resized(whole, len(each), length) for each in heads]
    ranks.exchange(outgoing, [tokens.share_views(part, TOKENS) for part in parts])
    share.zero_()
    for each, part in zip(heads, parts, strict=True):
        slice_of(share, HEADS, each).add_(part)
    return share


def _resized(like: torch.Tensor, heads: int, tokens: int) -> torch.Tensor:
    """Returns an uninitialised tensor like this one, but with these numbers of heads and tokens."""
    return like.new_empty((len(like), heads, tokens, *like.shape[TOKENS + 1 :]))


def _head_views(
    share: torch.Tensor, tokens: Placement, heads: list[range]
) -> list[list[torch.Tensor]]:
    """Returns, for each rank, views of that rank's heads in each run of this rank's share."""
    return [tokens.share_views(slice_of(share, HEADS, each), TOKENS) for each in heads]
