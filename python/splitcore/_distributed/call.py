"""Checks one rank's arguments before any tensor is sent, and sets up ring and Ulysses calls."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from splitcore._arrays import Array, as_floats
from splitcore._attention import attention
from splitcore._backward import refuse_without_gradients
from splitcore._distributed.agreement import Agreement
from splitcore._distributed.autograd import (
    Node,
    as_values,
    gradient_facts,
    needing_gradients,
    record,
)
from splitcore._distributed.placement import Order, Placement, check_order
from splitcore._distributed.ranks import Group, Ranks
from splitcore._distributed.tensors import as_kind_of, as_tensor
from splitcore._mask import Mask
from splitcore._numbers import real

Layout = Literal["bhsd", "bshd"]

HEADS, TOKENS = 1, 2
_MASK_FIELDS = ("left", "right", "align", "offset", "prefix")


def check_call(
    q: torch.Tensor, k: Any, v: Any, layout: Layout, options: dict[str, Any]
) -> dict[str, object]:
    """Checks this rank's arguments, and returns the facts that must be the same on every rank.

    It runs `attention` with no queries, so that the library's own checks raise their usual errors.
    """
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout is {layout!r}; expected 'bhsd' or 'bshd'")
    heads, tokens = layout.index("h"), layout.index("s")
    none = q.narrow(tokens, 0, 0) if q.ndim == len(layout) else q
    out = attention(none, k, v, layout=layout, **options)
    scale, softcap, sinks = _scoring(options, q.device)
    sink_values = None if sinks is None else sinks.tolist()
    # A sink of +inf makes the lse +inf, which `merge` reads as a part that saw no key.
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
    """Returns the scale and the softcap as floats, and the sinks as a float32 tensor, or None."""
    scale, softcap, sinks = (options[name] for name in ("scale", "softcap", "sinks"))
    if sinks is not None:
        sinks = as_tensor(as_floats(sinks, "sinks", None), "sinks").to(device, torch.float32)
    return (
        None if scale is None else real(scale, "scale"),
        None if softcap is None else real(softcap, "softcap"),
        sinks,
    )


def publish(like: Array, results: Sequence[torch.Tensor]) -> Any:
    """Returns `out` for the results (out,), or else (out, lse), in the library of `like`."""
    arrays = tuple(as_kind_of(like, x) for x in results)
    return arrays if len(arrays) > 1 else arrays[0]


class Inputs(NamedTuple):
    """This rank's shares of q, k and v, detached and viewed as "bhsd", and the float32 sinks."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor | None


@dataclass(frozen=True)
class ShardedCall:
    """A ring or Ulysses call on which all ranks have agreed, without its tensors.

    `queries` and `keys` say which tokens every rank holds.
    """

    ranks: Ranks
    queries: Placement
    keys: Placement
    layout: Layout
    mask: Mask
    scale: float | None
    softcap: float | None
    return_lse: bool
    wanted: tuple[str, ...]  # The fields of `Inputs` that need gradients.

    def in_callers_memory_order(self, result: torch.Tensor) -> torch.Tensor:
        """Returns an equal "bhsd" tensor that is contiguous when viewed in the caller's layout."""
        return _reorder(_reorder(result, self.layout).contiguous(), self.layout)


def run_over_shares(
    function: str,
    method: Callable[[ShardedCall, Inputs], Node],
    group: Group,
    arrays: tuple[Array, Array, Array],
    order: Order | None,
    layout: Layout,
    return_lse: bool,
    options: dict[str, Any],
) -> Any:
    """Checks a call on all ranks, runs `method`, and returns the result in the caller's layout.

    `function` is the public function's name, and `arrays` are this rank's shares of q, k and v.
    The outputs of `method` are out, and lse if it is to be returned, in the "bhsd" layout.
    """
    ranks, given_sinks = Ranks(group), options["sinks"]
    with Agreement(ranks, function) as agreement:
        wanted = needing_gradients(dict(zip(Inputs._fields, (*arrays, given_sinks), strict=True)))
        q, k, v = (as_values(x, name) for x, name in zip(arrays, "qkv", strict=True))
        if "sinks" in wanted:
            options = options | {"sinks": as_values(given_sinks, "sinks")}
        mask = Mask() if options["mask"] is None else options["mask"]
        for name in ("tree", "keep", "blocks"):
            if getattr(mask, name, None) is not None:
                raise ValueError(f"mask.{name} was given; expected only a band and a prefix")
        facts = check_call(q, k, v, layout, options)
        facts |= {f"mask.{name}": getattr(mask, name) for name in _MASK_FIELDS}
        if order is not None or options["mask"] is not None:
            order = check_order(order)
        facts |= {"order": order, "return_lse": bool(return_lse), **gradient_facts(wanted)}
        if wanted:
            _check_for_gradients(arrays, wanted)
            refuse_without_gradients(q, k, v, options)
        q, k, v = (_reorder(x, layout) for x in (q, k, v))
        agreement.state(facts, q.shape[TOKENS], k.shape[TOKENS])
    # Without a mask the result does not depend on the order, so a missing order may be either.
    queries, keys = (Placement(order or "zigzag", lengths) for lengths in agreement.wait())
    if mask.left is not None or mask.right is not None:
        queries.check_lengths("q")
        keys.check_lengths("k")
    scale, softcap, sinks = _scoring(options, q.device)
    if wanted and sinks is not None:
        sinks = sinks.clone()  # Autograd would not notice a later change to a NumPy array.
    call = ShardedCall(ranks, queries, keys, layout, mask, scale, softcap, bool(return_lse), wanted)
    node = method(call, Inputs(q, k, v, sinks))
    results = node.outputs
    if wanted:
        results = record(agreement, [*(_reorder(x, layout) for x in arrays), given_sinks], node)
    return publish(arrays[0], [_reorder(x, layout) for x in results])


def _check_for_gradients(arrays: tuple[Array, Array, Array], wanted: tuple[str, ...]) -> None:
    """Raises unless q, k and v are tensors that autograd can save for the backward pass."""
    for x, name in zip(arrays, "qkv", strict=True):
        if not isinstance(x, torch.Tensor) or x.is_inference():
            kind = (
                "was made in inference mode" if isinstance(x, torch.Tensor) else "is a NumPy array"
            )
            raise ValueError(
                f"{name} {kind}, but {wanted[0]} requires gradients; expected an ordinary PyTorch "
                "tensor"
            )


def _reorder(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Views a tensor in `layout` as "bhsd". The same transpose also converts it back."""
    return tensor if layout == "bhsd" else tensor.transpose(HEADS, TOKENS)
