"""Ring attention: the queries stay on their rank, and each rank's K and V go round the ring."""

from functools import partial
from typing import Any

import torch

from splitcore._arrays import Array
from splitcore._attention import attention, merge
from splitcore._distributed.autograd import Node
from splitcore._distributed.band import Band
from splitcore._distributed.call import TOKENS, Inputs, Layout, ShardedCall, run_over_shares
from splitcore._distributed.placement import Order, slice_of
from splitcore._distributed.ranks import Group, Ranks
from splitcore._distributed.ring_backward import ring_backward
from splitcore._distributed.ring_steps import (
    Hop,
    KvRun,
    Piece,
    Rows,
    own_runs,
    plan_hops,
    start_hop,
)
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask


class RunningResult:
    """The float32 result of this rank's queries, over the keys that have been added so far."""

    def __init__(self, call: ShardedCall, inputs: Inputs, band: Band) -> None:
        self._band = band
        self._attend = partial(
            attention,
            scale=call.scale,
            softcap=call.softcap,
            return_lse=True,
            out_dtype=torch.float32,
        )
        # Start from the result over no keys. Only this call adds the sinks, so they count once.
        k, v = (slice_of(x, TOKENS, range(0)) for x in (inputs.k, inputs.v))
        self.out, self.lse = self._attend(inputs.q, k, v, sinks=inputs.sinks)
        self._rows = Rows(call, band, (inputs.q, self.out, self.lse))

    def add(self, kv: KvRun) -> None:
        """Attends to the keys that the mask leaves visible in `kv`, and merges the result in."""
        for rows, keys, (q, out, lse) in self._rows.seeing(kv.keys):
            _, k, v = kv.cut(keys)
            new_out, new_lse = self._attend(q, k, v, mask=self._band.block_mask(rows, keys))
            out[...], lse[...] = merge([out, new_out], [lse, new_lse])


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

    With CPU tensors, the call takes part in autograd, and every rank must run its backward pass.
    The gradients of q, k and v are this rank's shares of one process's. The gradient of `sinks` is
    this rank's part of a sum over the ranks.
    """
    options = {"scale": scale, "mask": mask, "softcap": softcap, "sinks": sinks}
    return run_over_shares(
        "ring_attention", _ring, group, (q, k, v), order, layout, return_lse, options
    )


def _ring(call: ShardedCall, inputs: Inputs) -> Node:
    band = Band.of(call.mask, len(inputs.q), call.queries.total, call.keys.total)
    result = RunningResult(call, inputs, band)
    held = own_runs(call, inputs.k, inputs.v)
    for hop in plan_hops(band, call.queries, call.keys, call.ranks.own, Piece()):
        held = _step(call.ranks, hop, held, result)
    # The out that is saved is the one that the caller gets, so saving it takes no memory.
    out, lse = call.in_callers_memory_order(result.out.to(inputs.q.dtype)), result.lse
    results = (out, lse) if call.return_lse else (out,)
    # See `attention_for_backward` for the residue. With float32, it is zeros that take no memory.
    is_rounded = bool(call.wanted) and out.dtype is not torch.float32
    residue = (result.out.sub_(out) if is_rounded else out.new_zeros(())).bfloat16()
    saved = (*inputs, out, lse, residue.expand(out.shape))
    return Node(results, saved, partial(ring_backward, call))


def _step(ranks: Ranks, hop: Hop, held: list[KvRun], result: RunningResult) -> list[KvRun]:
    """Attends to the keys that this rank holds while passing them on. Returns those that arrive."""
    arriving, transfers = start_hop(ranks, hop, held)
    for kv in held:
        result.add(kv)
    for transfer in transfers:
        transfer.wait()
    return arriving
