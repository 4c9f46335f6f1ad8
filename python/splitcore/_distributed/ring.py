"""Ring attention: the queries stay on their rank, and each rank's K and V go round the ring."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from splitcore._arrays import Array
from splitcore._attention import attention, merge
from splitcore._distributed.band import Band, hull
from splitcore._distributed.call import TOKENS, Layout, Result, ShardedCall, run_over_shares
from splitcore._distributed.placement import Order, Placement, slice_of
from splitcore._distributed.ranks import Group, Ranks
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask

# The most queries in one attention call. It keeps the partial results small, because malloc reuses
# large aligned allocations poorly. Tuned with `_bench.distributed` on Zen 3.
_SLAB_QUERIES = 1024


class KvRun(NamedTuple):
    """K and V for one run of consecutive positions, `keys`, in the whole sequence."""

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


class RunningResult:
    """The float32 result of this rank's queries, over the keys that have been added so far."""

    def __init__(self, call: ShardedCall, band: Band) -> None:
        self._band = band
        self._attend = partial(
            attention,
            scale=call.scale,
            softcap=call.softcap,
            return_lse=True,
            out_dtype=torch.float32,
        )
        # Start from the result over no keys. Only this call adds the sinks, so they count once.
        k, v = (slice_of(x, TOKENS, range(0)) for x in (call.k, call.v))
        self.out, self.lse = self._attend(call.q, k, v, sinks=call.sinks)
        views = (call.queries.share_views(x, TOKENS) for x in (call.q, self.out, self.lse))
        self._runs = list(zip(call.queries.runs()[call.ranks.own], *views, strict=True))

    def add(self, kv: KvRun) -> None:
        """Attends to the keys that the mask leaves visible in `kv`, and merges the result in."""
        for run, *views in self._runs:
            for first in range(0, len(run), _SLAB_QUERIES):
                rows = run[first : first + _SLAB_QUERIES]
                if keys := self._band.seen(rows, kv.keys):
                    q, out, lse = (slice_of(x, TOKENS, rows, run.start) for x in views)
                    _, k, v = kv.cut(keys)
                    new_out, new_lse = self._attend(q, k, v, mask=self._band.block_mask(rows, keys))
                    out[...], lse[...] = merge([out, new_out], [lse, new_lse])


class Hop(NamedTuple):
    """The key positions that a rank sends and receives in one step, with a range for each run."""

    sent: list[range]
    received: list[range]


# Cached, because a model's layers make the same call one after another.
@lru_cache(maxsize=16)
def plan_hops(band: Band, queries: Placement, keys: Placement, rank: int) -> list[Hop]:
    """Returns what `rank` sends and receives in each step of the ring.

    A key is passed on only if some rank later in the ring has a query that sees it. The last step
    therefore moves nothing.
    """
    query_runs, key_runs, count = queries.runs(), keys.runs(), len(keys.lengths)

    def carried(owner: int, hops: int) -> list[range]:
        """Returns the keys of `owner` that are needed by ranks at least `hops` after it."""
        ahead = [run for step in range(hops, count) for run in query_runs[(owner + step) % count]]
        return [hull(band.seen(rows, run) for rows in ahead) for run in key_runs[owner % count]]

    return [
        Hop(carried(rank - step, step + 1), carried(rank - step - 1, step + 1))
        for step in range(count)
    ]


@outside_graphs
def ring_attention(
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
    """Returns this rank's share of `attention` over a whole sequence, from shares of q, k and v.

    K and V pass from rank to rank, while each rank attends to the keys that it currently holds.

    `mask` refers to positions in the whole sequence, and must have no `tree` or `keep`. A mask
    requires `order`: "zigzag" for shares that `shard` made by default, or "contiguous" if rank r
    holds the r-th run of tokens, of any length. The other keywords are those of `attention`.
    """
    options = {"scale": scale, "mask": mask, "softcap": softcap, "sinks": sinks}
    return run_over_shares(
        "ring_attention", _ring, group, (q, k, v), order, layout, return_lse, options
    )


def _ring(call: ShardedCall) -> Result:
    rank = call.ranks.own
    band = Band.of(call.mask, len(call.q), call.queries.total, call.keys.total)
    result = RunningResult(call, band)
    k, v = (call.keys.share_views(x, TOKENS) for x in (call.k, call.v))
    held = list(map(KvRun, call.keys.runs()[rank], k, v))
    for hop in plan_hops(band, call.queries, call.keys, rank):
        held = _step(call.ranks, hop, held, result)
    return result.out.to(call.q.dtype), result.lse


def _step(ranks: Ranks, hop: Hop, held: list[KvRun], result: RunningResult) -> list[KvRun]:
    """Attends to the keys that this rank holds while passing them on. Returns those that arrive."""
    leaving = map(KvRun.cut, held, hop.sent)
    outgoing = [x.contiguous() for kv in leaving for x in (kv.k, kv.v)]
    arriving = list(map(KvRun.room_for, held, hop.received))
    transfers = ranks.start_passing(outgoing, [x for kv in arriving for x in (kv.k, kv.v)])
    for kv in held:
        result.add(kv)
    for transfer in transfers:
        transfer.wait()
    return arriving
