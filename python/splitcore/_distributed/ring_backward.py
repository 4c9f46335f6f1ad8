"""The backward pass of ring attention.

K and V go round the ring again. With the out and lse of its whole rows, a rank computes each
block's part of the gradients. It adds the part of q's gradient to its own sum, and sends the parts
of k's and v's straight to the rank that owns those keys, while it computes the next step. All sums
are in float32 and in the order of the steps, so the same call gives the same bits.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch

from splitcore._backward import gradients_of
from splitcore._distributed.autograd import OptionalTensors
from splitcore._distributed.band import Band, hull
from splitcore._distributed.call import TOKENS, ShardedCall
from splitcore._distributed.placement import Placement, slice_of
from splitcore._distributed.ranks import Ranks
from splitcore._distributed.ring_steps import (
    Hop,
    KvRun,
    Piece,
    Rows,
    own_runs,
    plan_hops,
    start_hop,
    tensors_of,
)

# The keys go round the ring in this many pieces, one piece after another. A step has up to eight
# buffers of a piece's size, so with three pieces they and the sums fit the ring's bound on memory.
_PIECES = 3


def ring_backward(
    call: ShardedCall, saved: Sequence[torch.Tensor], d_results: Sequence[torch.Tensor]
) -> OptionalTensors:
    """Returns the gradients of this rank's q, k and v, and its queries' part of that of the sinks.

    `saved` is q, k, v, sinks, out, lse and out's residue. `d_results` is the gradient of out, and
    that of lse if lse was returned.
    """
    q, k, v, sinks, out, lse, residue = saved
    d_out, d_lse = d_results if call.return_lse else (d_results[0], torch.zeros_like(lse))
    d_sinks = None
    if "sinks" in call.wanted:  # This gradient depends on no key.
        no_k, no_v = (slice_of(x, TOKENS, range(0)) for x in (k, v))
        options = {"sinks": sinks, "out_residue": residue}
        d_sinks = gradients_of(
            q, no_k, no_v, out, lse, d_out, d_lse, options, ["sinks"], has_all_keys=False
        ).sinks
    # A sum that is not wanted has a width of 0, so it takes no memory and is never sent.
    sums = {
        name: x.new_zeros((*x.shape[:-1], x.shape[-1] * (name in call.wanted)), dtype=torch.float32)
        for name, x in zip("qkv", (q, k, v), strict=True)
    }
    if call.wanted != ("sinks",):
        band = Band.of(call.mask, len(q), call.queries.total, call.keys.total)
        blocks = _Blocks(call, band, (q, out, lse, residue, d_out, d_lse, sums["q"]))
        _go_round(call, band, blocks, own_runs(call, k, v), own_runs(call, sums["k"], sums["v"]))
    return [*(x.to(q.dtype) if name in call.wanted else None for name, x in sums.items()), d_sinks]


class _Blocks:
    """Computes the gradients of this rank's queries over one run of keys at a time.

    `tensors` are this rank's q, out, lse, residue, d_out and d_lse, and the sum for q's gradient.
    """

    def __init__(self, call: ShardedCall, band: Band, tensors: Sequence[torch.Tensor]) -> None:
        self._band, self._rows = band, Rows(call, band, tensors)
        self._scoring = {"scale": call.scale, "softcap": call.softcap}
        self._wanted = [name for name in call.wanted if name != "sinks"]

    def add(self, kv: KvRun, d_kv: KvRun) -> None:
        """Adds to q's gradient and to `d_kv`, which must cover the keys that are seen in `kv`."""
        for rows, keys, (q, out, lse, residue, d_out, d_lse, d_q) in self._rows.seeing(kv.keys):
            (_, k, v), (_, d_k, d_v) = kv.cut(keys), d_kv.cut(keys)
            mask = self._band.block_mask(rows, keys)
            options = self._scoring | {"mask": mask, "out_residue": residue}
            parts = gradients_of(
                q,
                k,
                v,
                out,
                lse,
                d_out,
                d_lse,
                options,
                self._wanted,
                float32=True,
                has_all_keys=False,
            )
            for total, name in ((d_q, "q"), (d_k, "k"), (d_v, "v")):
                if name in self._wanted:
                    total.add_(getattr(parts, name))
            del parts  # Frees them before the next slab's are allocated.


class _Homecoming:
    """Sends gradients of keys to the keys' owners, and adds those that arrive to `sums`."""

    def __init__(self, ranks: Ranks, sums: list[KvRun]) -> None:
        self._ranks, self._sums = ranks, sums
        self._arriving: list[KvRun] = []
        self._transfers: list[torch.distributed.Work] = []

    def start(self, step: int, parts: list[KvRun], arriving_keys: list[range]) -> None:
        """Starts sending the gradients of the keys that this rank held in `step`."""
        self._arriving = list(map(KvRun.room_for, self._sums, arriving_keys))
        outgoing, incoming = tensors_of(parts), tensors_of(self._arriving)
        # The tags follow those of K and V, which may be on their way to the same rank.
        self._transfers = self._ranks.start_passing(outgoing, incoming, -step, len(outgoing))

    def finish(self) -> None:
        """Waits for the transfers that are under way, if any, and adds what they brought."""
        for transfer in self._transfers:
            transfer.wait()
        for total, part in zip(self._sums, self._arriving, strict=False):
            _, d_k, d_v = total.cut(part.keys)
            d_k.add_(part.k)
            d_v.add_(part.v)
        self._arriving, self._transfers = [], []


def _go_round(
    call: ShardedCall, band: Band, blocks: _Blocks, own: list[KvRun], sums: list[KvRun]
) -> None:
    """Takes each piece of the keys round the ring. `sums` collects the gradients of `own`."""
    homecoming = _Homecoming(call.ranks, sums)
    for number in range(_PIECES):
        piece = Piece(number, _PIECES)
        route = band, call.queries, call.keys, call.ranks.own, piece
        held = [kv.cut(piece.of(kv.keys)) for kv in own]
        for step, (hop, back) in enumerate(
            zip(plan_hops(*route), _plan_returns(*route), strict=True)
        ):
            arriving, transfers = start_hop(call.ranks, hop, held)
            # In step 0 the keys are this rank's own, so their gradients go straight to the sums.
            parts = list(map(_zeros_for, sums, back.sent)) if step else sums
            for kv, d_kv in zip(held, parts, strict=True):
                blocks.add(kv, d_kv)
            while transfers:  # A transfer keeps its buffer alive, so each is dropped when done.
                transfers.pop().wait()
            homecoming.finish()
            if step:
                homecoming.start(step, parts, back.received)
            held = arriving
    homecoming.finish()


def _zeros_for(like: KvRun, keys: range) -> KvRun:
    _, k, v = like.room_for(keys)
    return KvRun(keys, k.zero_(), v.zero_())


@lru_cache(maxsize=64)
def _plan_returns(
    band: Band, queries: Placement, keys: Placement, rank: int, piece: Piece
) -> list[Hop]:
    """Returns, for each step, the keys whose gradients `rank` sends to their owner and receives.

    In step s, it holds the keys of the rank s before it, and its own are on the rank s after it.
    """
    query_runs, key_runs, count = queries.runs(), keys.runs(), len(keys.lengths)

    def seen(owner: int, holder: int) -> list[range]:
        pieces = map(piece.of, key_runs[owner % count])
        return [hull(band.seen(rows, run) for rows in query_runs[holder % count]) for run in pieces]

    return [Hop(seen(rank - step, rank), seen(rank, rank + step)) for step in range(count)]
