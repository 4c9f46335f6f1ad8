"""What both passes do in a step of the ring: which keys move, and which rows see them."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.distributed as dist

from splitcore._distributed.band import Band, hull
from splitcore._distributed.call import TOKENS, ShardedCall
from splitcore._distributed.placement import Placement, slice_of
from splitcore._distributed.ranks import Ranks

# The most queries in one attention call. It keeps the partial results small, because malloc reuses
# large aligned allocations poorly. Tuned with `_bench.distributed` on Zen 3.
_SLAB_QUERIES = 1024


class KvRun(NamedTuple):
    """K and V, or their gradients, for one run of consecutive positions, `keys`."""

    keys: range
    k: torch.Tensor
    v: torch.Tensor

    def cut(self, keys: range) -> "KvRun":
        """Returns a view of these positions only."""
        return KvRun(keys, *(slice_of(x, TOKENS, keys, self.keys.start) for x in (self.k, self.v)))

    def room_for(self, keys: range) -> "KvRun":
        """Returns uninitialised K and V like these, with room to receive these positions."""
        k, v = (x.new_empty((*x.shape[:TOKENS], len(keys), x.shape[-1])) for x in (self.k, self.v))
        return KvRun(keys, k, v)


def own_runs(call: ShardedCall, k: torch.Tensor, v: torch.Tensor) -> list[KvRun]:
    """Returns views of the runs in this rank's share of k and v."""
    views = (call.keys.share_views(x, TOKENS) for x in (k, v))
    return list(map(KvRun, call.keys.runs()[call.ranks.own], *views))


def tensors_of(runs: Sequence[KvRun]) -> list[torch.Tensor]:
    return [x for kv in runs for x in (kv.k, kv.v)]


class Piece(NamedTuple):
    """One of `total` nearly equal parts of every run of keys. By default, it is the whole run."""

    number: int = 0
    total: int = 1

    def of(self, run: range) -> range:
        first, stop = (len(run) * n // self.total for n in (self.number, self.number + 1))
        return run[first:stop]


class Hop(NamedTuple):
    """The key positions that a rank sends and receives in one step, with a range for each run."""

    sent: list[range]
    received: list[range]


# Cached, because a model's layers make the same call one after another.
@lru_cache(maxsize=64)
def plan_hops(
    band: Band, queries: Placement, keys: Placement, rank: int, piece: Piece
) -> list[Hop]:
    """Returns what `rank` sends and receives in each step that takes `piece` round the ring.

    A key is passed on only if some rank later in the ring has a query that sees it. The last step
    therefore moves nothing.
    """
    query_runs, key_runs, count = queries.runs(), keys.runs(), len(keys.lengths)

    def carried(owner: int, hops: int) -> list[range]:
        """Returns the keys of `owner` that are needed by ranks at least `hops` after it."""
        ahead = [run for step in range(hops, count) for run in query_runs[(owner + step) % count]]
        pieces = map(piece.of, key_runs[owner % count])
        return [hull(band.seen(rows, run) for rows in ahead) for run in pieces]

    return [
        Hop(carried(rank - step, step + 1), carried(rank - step - 1, step + 1))
        for step in range(count)
    ]


def start_hop(ranks: Ranks, hop: Hop, held: list[KvRun]) -> tuple[list[KvRun], list[dist.Work]]:
    """Starts passing keys on. Returns the keys that will arrive, and the transfers to wait for."""
    outgoing = [x.contiguous() for x in tensors_of(list(map(KvRun.cut, held, hop.sent)))]
    arriving = list(map(KvRun.room_for, held, hop.received))
    return arriving, ranks.start_passing(outgoing, tensors_of(arriving))


class Rows:
    """This rank's queries, with tensors that have a row for each of them, such as q and out."""

    def __init__(self, call: ShardedCall, band: Band, tensors: Sequence[torch.Tensor]) -> None:
        self._band = band
        views = (call.queries.share_views(x, TOKENS) for x in tensors)
        self._runs = list(zip(call.queries.runs()[call.ranks.own], *views, strict=True))

    def seeing(self, keys: range) -> Iterator[tuple[range, range, list[torch.Tensor]]]:
        """Yields each slab of queries that sees any of `keys`.

        A slab is its positions, the keys that it sees, and its view of each tensor.
        """
        for run, *views in self._runs:
            for first in range(0, len(run), _SLAB_QUERIES):
                rows = run[first : first + _SLAB_QUERIES]
                if seen := self._band.seen(rows, keys):
                    yield rows, seen, [slice_of(x, TOKENS, rows, run.start) for x in views]
