"""One rank's arguments to attention, checked by the library before any tensor travels."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from splitcore._arrays import Array, as_floats
from splitcore._attention import attention
from splitcore._distributed.agreement import Agreement
from splitcore._distributed.placement import Order, Placement, check_order
from splitcore._distributed.ranks import Group, Ranks
from splitcore._distributed.tensors import as_kind_of, as_tensor
from splitcore._mask import Mask
from splitcore._numbers import real

Layout = Literal["bhsd", "bshd"]
# (out, lse), with the heads before the tokens.
Result = tuple[torch.Tensor, torch.Tensor]

HEADS, TOKENS = 1, 2
_MASK_FIELDS = ("left", "right", "align", "offset", "prefix")


def check_call(
    q: torch.Tensor, k: Any, v: Any, layout: Layout, options: dict[str, Any]
) -> dict[str, object]:
    """Runs the call with no queries, for its errors. Returns the facts that ranks must share."""
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout is {layout!r}; expected 'bhsd' or 'bshd'")
    heads, tokens = layout.index("h"), layout.index("s")
    none = q.narrow(tokens, 0, 0) if q.ndim == len(layout) else q
    out = attention(none, k, v, layout=layout, **options)
    scale, softcap, sinks = _scoring(options, q.device)
    sink_values = None if sinks is None else sinks.tolist()
    # Such a sink makes the lse +inf, and a merge would take the part that holds it for empty.
    if sink_values is not None and math.inf in sink_values:
        raise ValueError("sinks holds +inf; expected finite values or -inf")
    return {
        "layout": layout,
        "the batch size": q.shape[0],
        "q's head count": q.shape[heads],
        "k's head count": k.shape[heads],
        "q's width": q.shape[-1],
        "v's width": out.shape[-1],
        "q's dtype": q.dtype,
        "q's device": q.device.type,
        "scale": scale,
        "softcap": softcap,
        "sinks": sink_values,
    }


def _scoring(
    options: dict[str, Any], device: torch.device
) -> tuple[float | None, float | None, torch.Tensor | None]:
    """The scale, the soft cap and the sinks, each in one form however it was given."""
    scale, softcap, sinks = (options[name] for name in ("scale", "softcap", "sinks"))
    if sinks is not None:
        sinks = as_tensor(as_floats(sinks, "sinks", None), "sinks").to(device, torch.float32)
    return (
        None if scale is None else real(scale, "scale"),
        None if softcap is None else real(softcap, "softcap"),
        sinks,
    )


def publish(like: Array, out: torch.Tensor, lse: torch.Tensor, return_lse: bool) -> Any:
    return (as_kind_of(like, out), as_kind_of(like, lse)) if return_lse else as_kind_of(like, out)


@dataclass(frozen=True)
class SharedCall:
    """Attention over shares, on which all ranks have agreed. Its tensors are "bhsd" views."""

    ranks: Ranks
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    queries: Placement
    keys: Placement
    mask: Mask
    scale: float | None
    softcap: float | None
    sinks: torch.Tensor | None
    return_lse: bool


def run_over_shares(
    function: str,
    method: Callable[[SharedCall], Result],
    group: Group,
    arrays: tuple[Array, Array, Array],
    order: Order | None,
    layout: Layout,
    return_lse: bool,
    options: dict[str, Any],
) -> Any:
    ranks = Ranks(group)
    with Agreement(ranks, function) as agreement:
        q, k, v = (as_tensor(x, name) for x, name in zip(arrays, "qkv", strict=True))
        mask = Mask() if options["mask"] is None else options["mask"]
        for name in ("tree", "keep"):
            if getattr(mask, name, None) is not None:
                raise ValueError(f"mask.{name} was given; expected only a band and a prefix")
        facts = check_call(q, k, v, layout, options)
        facts |= {f"mask.{name}": getattr(mask, name) for name in _MASK_FIELDS}
        if order is not None or options["mask"] is not None:
            order = check_order(order)
        facts |= {"order": order, "return_lse": bool(return_lse)}
        q, k, v = (_reorder(x, layout) for x in (q, k, v))
        agreement.state(facts, q.shape[TOKENS], k.shape[TOKENS])
    # Without a mask the result does not depend on the order, so any one will serve.
    queries, keys = (Placement(order or "zigzag", lengths) for lengths in agreement.wait())
    if mask.left is not None or mask.right is not None:
        queries.check_lengths("q")
        keys.check_lengths("k")
    scale, softcap, sinks = _scoring(options, q.device)
    out, lse = method(
        SharedCall(ranks, q, k, v, queries, keys, mask, scale, softcap, sinks, return_lse)
    )
    return publish(arrays[0], _reorder(out, layout), _reorder(lse, layout), return_lse)


def _reorder(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """A view from the layout to "bhsd", or back."""
    return tensor if layout == "bhsd" else tensor.transpose(HEADS, TOKENS)
