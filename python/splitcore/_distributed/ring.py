"""Queries stay where they are, and each rank's K and V go round the ring."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from splitcore._arrays import Array
from splitcore._attention import attention, merge
from splitcore._distributed.band import Band, hull
from splitcore._distributed.call import TOKENS, Layout, Result, SharedCall, run_over_shares
from splitcore._distributed.placement import Order, Placement, part
from splitcore._distributed.ranks import Group, Ranks
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask

# Queries are taken this many at a time, so that partial results stay small: malloc reuses large
# aligned blocks poorly. From `_bench.distributed` on Zen 3.
_SLAB_QUERIES = 1024


class Block(NamedTuple):
    """K and V at consecutive positions of the sequence."""

    keys: range
    k: torch.Tensor
    v: torch.Tensor

    def cut(self, keys: range) -> "Block":
        return Block(keys, *(part(x, TOKENS, keys, self.keys.start) for x in (self.k, self.v)))

    def room_for(self, keys: range) -> "Block":
        k, v = (x.new_empty((*x.shape[:TOKENS], len(keys), x.shape[-1])) for x in (self.k, self.v))
        return Block(keys, k, v)


class Total:
    """The float32 result of this rank's queries, over the keys that they have met so far."""

    def __init__(self, call: SharedCall, band: Band) -> None:
        self._band = band
        self._attend = partial(
            attention,
            scale=call.scale,
            softcap=call.softcap,
            return_lse=True,
            out_dtype=torch.float32,
        )
        # The sink is counted once, here, in the result over no keys.
        k, v = (part(x, TOKENS, range(0)) for x in (call.k, call.v))
        self.out, self.lse = self._attend(call.q, k, v, sinks=call.sinks)
        views = (call.queries.share_views(x, TOKENS) for x in (call.q, self.out, self.lse))
        self._runs = list(zip(call.queries.runs()[call.ranks.own], *views, strict=True))

    def add(self, block: Block) -> None:
        for run, *views in self._runs:
            for first in range(0, len(run), _SLAB_QUERIES):
                rows = run[first : first + _SLAB_QUERIES]
                if keys := self._band.seen(rows, block.keys):
                    q, out, lse = (part(x, TOKENS, rows, run.start) for x in views)
                    _, k, v = block.cut(keys)
                    new_out, new_lse = self._attend(q, k, v, mask=self._band.block_mask(rows, keys))
                    out[...], lse[...] = merge([out, new_out], [lse, new_lse])


class Hop(NamedTuple):
    """The keys of each of a share's runs that a rank sends, and receives, in one step."""

    sent: list[range]
    received: list[range]


# A model's layers make the same call one after another.
@lru_cache(maxsize=16)
def plan_hops(band: Band, queries: Placement, keys: Placement, rank: int) -> list[Hop]:
    """Keys travel only while some rank ahead of them sees them. The last step moves nothing."""
    query_runs, key_runs, count = queries.runs(), keys.runs(), len(keys.lengths)

    def carried(owner: int, hops: int) -> list[range]:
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
    """This rank's share of `attention` over the whole sequence, from shares of q, k and v.

    K and V pass from rank to rank while each works on the block that it holds. `mask` speaks of
    the whole sequence, and may have no `tree` or `keep`. A mask requires `order`: "zigzag" for
    shares that `shard` made by default, or "contiguous" if rank r holds the r-th run of tokens, of
    any length. The other keywords are `attention`'s.
    """
    options = {"scale": scale, "mask": mask, "softcap": softcap, "sinks": sinks}
    return run_over_shares(
        "ring_attention", _ring, group, (q, k, v), order, layout, return_lse, options
    )


def _ring(call: SharedCall) -> Result:
    rank = call.ranks.own
    band = Band.of(call.mask, len(call.q), call.queries.total, call.keys.total)
    total = Total(call, band)
    k, v = (call.keys.share_views(x, TOKENS) for x in (call.k, call.v))
    blocks = list(map(Block, call.keys.runs()[rank], k, v))
    for hop in plan_hops(band, call.queries, call.keys, rank):
        blocks = _step(call.ranks, hop, blocks, total)
    return total.out.to(call.q.dtype), total.lse


def _step(ranks: Ranks, hop: Hop, blocks: list[Block], total: Total) -> list[Block]:
    """Adds the blocks to the total while passing them on. Returns those that arrived."""
    leaving = map(Block.cut, blocks, hop.sent)
    outgoing = [x.contiguous() for block in leaving for x in (block.k, block.v)]
    arriving = list(map(Block.room_for, blocks, hop.received))
    transfers = ranks.start_passing(outgoing, [x for block in arriving for x in (block.k, block.v)])
    for block in blocks:
        total.add(block)
    for transfer in transfers:
        transfer.wait()
    return arriving
