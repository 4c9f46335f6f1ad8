"""The operator that stands for a model's attention call in a graph, and its backward pass.

Exported programs hold this operator by name, so new parameters go at the end, with defaults.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitcore._torch.define import Autograd, define
from splitcore._torch.define_attention import read_seed
from splitcore._torch.derivatives import recomputed_gradients, without_second_derivatives
from splitcore._transformers import calls
from splitcore._transformers.graphs.cache import linked_tokens
from splitcore._transformers.kernel_masks import KernelMask, kernel_mask_of, lazy_mask
from splitcore._transformers.pattern import Pattern
from splitcore._transformers.serving import serve
from splitcore._transformers.totals import with_totals


class Arguments(NamedTuple):
    """The operator's arguments. The first `_LEARNED` have gradients."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None = None
    # The fields of a `Pattern`, which takes the place of `mask`.
    geometry: Tensor | None = None
    used: Tensor | None = None
    documents: Tensor | None = None
    positions: Tensor | None = None
    keep: Tensor | None = None
    # What `totals_in` returned.
    q_totals: Tensor | None = None
    k_totals: Tensor | None = None
    # The link to a layer of `Cache`. Its tokens take the place of `key` and `value`, which then
    # give only the shape of the result.
    cache: Tensor | None = None
    scale: float | None = None
    softcap: float | None = None
    compute: str = "exact"
    batch_invariant: bool = False
    is_training: bool = False
    dropout: float = 0.0
    seed: Tensor | None = None


_LEARNED = 6
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    float | None: "float?",
    float: "float",
    str: "str",
    bool: "bool",
}
_PARAMETERS = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {x}" for x, kind in Arguments.__annotations__.items()
)

# The latest masks, by the bytes of their patterns.
_recent_masks: dict[tuple[bytes | None, ...], KernelMask] = {}
_MOST_RECENT_MASKS = 4


def _attend(call: Arguments) -> Tensor:
    query, key, value, mask = call[:4]
    if call.cache is not None:
        key, value = linked_tokens(call.cache, key.dtype, value.dtype)
    if call.geometry is not None:
        pattern = Pattern(call.geometry, call.used, call.documents, call.positions, call.keep)
        mask = lazy_mask(_shared_kernel_mask(pattern), query.dtype, query.device)
    if call.q_totals is not None and call.k_totals is not None:
        mask = with_totals(mask, [call.q_totals, call.k_totals], query, key)
    scoring: dict[str, Any] = {
        "scale": call.scale,
        "softcap": call.softcap,
        "sinks": call.sinks,
        "compute": call.compute,
        "batch_invariant": call.batch_invariant,
    }
    if call.dropout:
        scoring.update(dropout=call.dropout, seed=read_seed(call.seed))
    return serve(query, key, value, mask, call.bias, scoring, call.is_training).contiguous()


def _shared_kernel_mask(pattern: Pattern) -> KernelMask:
    """Returns `kernel_mask_of(pattern)`, which is worked out once for all the layers of a model."""
    device = pattern.geometry.device
    if pattern.keep is not None:  # Comparing it would take as long as reading it again.
        return kernel_mask_of(pattern, device)
    contents = tuple([None if x is None else x.numpy().tobytes() for x in pattern])
    compact = _recent_masks.get(contents)
    if compact is None:
        if len(_recent_masks) >= _MOST_RECENT_MASKS:
            _recent_masks.clear()
        # Keep copies, since a compiler reuses its memory, and a later call may be in training.
        with torch.inference_mode(False):
            copies = Pattern._make(None if x is None else x.clone() for x in pattern)
            compact = _recent_masks[contents] = kernel_mask_of(copies, device)
    return compact


def _run(*arguments: Any) -> Tensor:
    out = _attend(Arguments(*arguments))
    calls[None] += 1
    return out


def _allocate(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
    _, heads, queries, _ = query.shape
    return query.new_empty((key.shape[0], queries, heads, value.shape[3]))


def _run_backward(d_out: Tensor, needed: list[bool], *arguments: Any) -> list[Tensor]:
    """Returns the gradients that `needed` marks.

    It runs the forward pass again under autograd, so masks and empty rows have the same gradients
    as in an uncompiled call.
    """

    def attend(*learned: Tensor | None) -> list[Tensor]:
        return [_attend(Arguments(*learned, *arguments[_LEARNED:]))]  # type: ignore[arg-type]

    # A dispatch mode runs an operator with autograd switched off, so switch it on again.
    with torch.inference_mode(False), torch.no_grad():
        inputs = [
            x.detach().requires_grad_() if is_needed else x
            for x, is_needed in zip(arguments, needed, strict=False)
        ]
        found = recomputed_gradients(attend, inputs, needed, [d_out])
    return [
        x.new_zeros(x.shape) if gradient is None else gradient.contiguous()
        for x, gradient, is_needed in zip(inputs, found, needed, strict=True)
        if is_needed
    ]


def _allocate_backward(d_out: Tensor, needed: list[bool], *arguments: Any) -> list[Tensor]:
    pairs = zip(arguments, needed, strict=False)
    return [x.new_empty(x.shape) for x, is_needed in pairs if is_needed]


class _Recorded(torch.autograd.Function):
    """A call of the operator, whose backward pass is an operator too."""

    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], *arguments: Any) -> Tensor:
        ctx.constants = [None if isinstance(x, Tensor) else x for x in arguments]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in arguments])
        return run(*arguments)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        pairs = zip(ctx.saved_tensors, ctx.constants, strict=True)
        arguments = [constant if x is None else x for x, constant in pairs]
        needed = ctx.needs_input_grad[1:]
        with torch.no_grad():
            found = _backward(d_out, list(needed[:_LEARNED]), *arguments)
        if torch.is_grad_enabled():
            found = without_second_derivatives(found, (*ctx.saved_tensors, d_out))
        gradients = iter(found)
        return None, *[next(gradients) if is_needed else None for is_needed in needed]


_backward = define(
    f"_model_attention_backward(Tensor d_out, bool[] needed, {_PARAMETERS}) -> Tensor[]",
    _run_backward,
    _allocate_backward,
)
model_attention = define(
    f"_model_attention({_PARAMETERS}) -> Tensor",
    _run,
    _allocate,
    Autograd(Arguments._fields[:_LEARNED], _Recorded.apply),
)
