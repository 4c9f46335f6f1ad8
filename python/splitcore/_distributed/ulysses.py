"""Ulysses attention: the ranks divide the heads between them during the call.

Each rank trades its own tokens of every head for every token of some heads, runs attention on
those heads, and trades the result back. The backward pass makes the same trades in reverse.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from splitcore._arrays import Array
from splitcore._attention import attention
from splitcore._backward import gradients_of
from splitcore._distributed.autograd import Node, OptionalTensors
from splitcore._distributed.call import HEADS, Inputs, Layout, ShardedCall, run_over_shares
from splitcore._distributed.placement import Order
from splitcore._distributed.ranks import Group
from splitcore._distributed.ulysses_heads import CallHeads, Heads, to_heads, to_tokens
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

    The arguments, the result and the gradients are the same. The number of ranks need not divide
    the head counts.
    """
    options = {"scale": scale, "mask": mask, "softcap": softcap, "sinks": sinks}
    return run_over_shares(
        "ulysses_attention", _ulysses, group, (q, k, v), order, layout, return_lse, options
    )


def _ulysses(call: ShardedCall, inputs: Inputs) -> Node:
    ranks, sinks = call.ranks, inputs.sinks
    heads = Heads(inputs.q.shape[HEADS], inputs.k.shape[HEADS], ranks.count)
    q = to_heads(ranks, inputs.q, call.queries, heads.q)
    k, v = (to_heads(ranks, x, call.keys, heads.kv) for x in (inputs.k, inputs.v))
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32)
    for some in heads.calls(ranks.own):
        _, lse[:, some.q] = attention(
            q[:, some.q],
            k[:, some.kv],
            v[:, some.kv],
            return_lse=True,
            out=out[:, some.q],
            **_options(call, sinks, some),
        )
    saved = (q, k, v, sinks, out, lse) if call.wanted else ()
    del q, k, v  # Unless they are saved, this frees them before the trades below allocate.
    results = (out, lse) if call.return_lse else (out,)
    shares = [to_tokens(ranks, x, call.queries, heads.q) for x in results]
    return Node(shares, saved, partial(_backward, call, heads))


def _backward(
    call: ShardedCall,
    heads: Heads,
    saved: Sequence[torch.Tensor],
    d_results: Sequence[torch.Tensor],
) -> OptionalTensors:
    """Returns the gradients of this rank's q, k and v, and its heads' part of that of the sinks.

    `saved` is q, k, v, sinks, out and lse. All but the sinks hold every token of this rank's heads.
    """
    ranks, (q, k, v, sinks, out, lse) = call.ranks, saved
    d_out, *d_lse = (to_heads(ranks, x, call.queries, heads.q) for x in d_results)
    # The parts of a KV head's gradient that several ranks compute are added in float32.
    kv_dtype = torch.float32 if heads.kv_overlap else q.dtype
    dtypes = {"q": q.dtype, "k": kv_dtype, "v": kv_dtype, "sinks": torch.float32}
    gradients = {
        name: torch.zeros_like(x, dtype=dtypes[name])
        for name, x in zip(Inputs._fields, (q, k, v, sinks), strict=True)
        if name in call.wanted
    }
    for some in heads.calls(ranks.own):
        rows, keys = (slice(None), some.q), (slice(None), some.kv)
        parts = gradients_of(
            q[rows],
            k[keys],
            v[keys],
            out[rows],
            lse[rows],
            d_out[rows],
            d_lse[0][rows] if d_lse else None,
            _options(call, sinks, some),
            call.wanted,
            float32=heads.kv_overlap,
        )
        places = {"q": rows, "k": keys, "v": keys, "sinks": (some.sinks,)}
        for name, gradient in gradients.items():
            gradient[places[name]] = getattr(parts, name)
    for name in "qkv":
        if name in gradients:
            tokens, owners = (call.queries, heads.q) if name == "q" else (call.keys, heads.kv)
            gradients[name] = to_tokens(ranks, gradients[name], tokens, owners).to(q.dtype)
    return [gradients.get(name) for name in Inputs._fields]


def _options(call: ShardedCall, sinks: torch.Tensor | None, some: CallHeads) -> dict[str, Any]:
    """Returns the keywords of `attention` for some of this rank's heads."""
    own_sinks = None if sinks is None else sinks[some.sinks]
    return {"mask": call.mask, "scale": call.scale, "softcap": call.softcap, "sinks": own_sinks}
