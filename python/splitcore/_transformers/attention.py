"""The attention function that transformers' models call.

Its result and its gradients are those of the model's own eager function, up to rounding. A call
that the kernel cannot serve goes to the eager function, and `stats()` counts it under the reason.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from splitcore._graphs import outside_graphs
from splitcore._refusals import is_refusal
from splitcore._torch.context import unfit_context
from splitcore._transformers import calls, paged
from splitcore._transformers.eager import Eager, computes_usual_attention, eager_of
from splitcore._transformers.fitness import DTYPES, scoring_of, unfit_arguments, with_one_dtype
from splitcore._transformers.graphs.attention import attend_in_graph
from splitcore._transformers.pattern import additive_form
from splitcore._transformers.selection import refuse_dropped_mask, with_selection
from splitcore._transformers.serving import serve
from splitcore._transformers.shortcut import offer_shortcut, try_shortcut
from splitcore._transformers.totals import dense_with_totals, totals_in, with_totals
from splitcore._transformers.variants import DEFAULT, Variant
from splitcore._transformers.weights import weights_are_wanted


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *others: Any,
    splitcore_variant: Variant = DEFAULT,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Runs one attention call of `module`, on splitcore if it can and on the eager function if not.

    `query`, `key` and `value` are [batch, heads, tokens, width]. Returns the output, as [batch,
    queries, heads, width], and the attention weights, which are None when splitcore serves the
    call.
    """
    is_traced = is_compiling()
    if not (is_traced or splitcore_variant or others):
        out = try_shortcut(module, query, key, value, attention_mask, options)
        if out is not None:
            calls[None] += 1
            return out, None
    call = module, query, key, value, attention_mask, others, splitcore_variant, options
    if is_traced and (result := attend_in_graph(*call)) is not None:
        return result
    return _attend_now(*call)


@outside_graphs
def _attend_now(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    others: tuple[Any, ...],
    variant: Variant,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    eager, reason, step = eager_of(module), unfit_context(), None
    if eager.gives_indices_in_place_of_mask:
        mask = with_selection(module, query, key.shape[2], mask, options)
    elif mask is None and "block_indices" in options and "cache_position" in options:
        refuse_dropped_mask(module)
    if "read_index" in options:  # Only `generate_batch` passes it.
        step = paged.step_of(mask, options)
    elif "cu_seq_lens_q" in options and (totals := totals_in(options, module, query, key)):
        if reason or query.is_meta:
            mask = dense_with_totals(mask, totals[0], query, key)
        else:
            mask = with_totals(mask, totals, query, key)

    if others:
        reason = "arguments"
    reason = reason or _unfit_call(eager, variant, module, (query, key, value, mask), options)
    if reason is None:
        bias = options.get("position_bias") if eager.applies_position_bias else None
        scoring = scoring_of(eager, variant, module.training, options)
        try:
            out = serve(
                *with_one_dtype(query, key, value), mask, bias, scoring, module.training, step
            )
        # We leave the checks of dtypes and shapes to C++, which is faster, and catch its refusal.
        except (TypeError, ValueError) as error:
            if not is_refusal(error):
                raise
            reason = _name_refusal(query, key, value)
        else:
            if not (module.training or options.get("dropout")):
                offer_shortcut(module, eager)
            calls[None] += 1
            return out, None

    if step is not None:
        mask = step.keep(query.shape[2], key.shape[2])
    if mask is not None and mask.dtype is torch.bool:
        mask = additive_form(mask, query.dtype)
    result = eager.function(module, query, key, value, mask, *others, **options)
    calls[reason] += 1
    return result


def _unfit_call(
    eager: Eager,
    variant: Variant,
    module: torch.nn.Module,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: dict[str, Any],
) -> str | None:
    """Returns the reason why this call must go to the eager function, or None if there is none.

    The first time that a module's call passes the other checks in each mode, this also tests
    whether its eager function is the usual formula. `eager.is_usual` remembers the answer.
    """
    query, key, value, mask = operands
    if type(query) is not Tensor and type(query) is not torch.nn.Parameter:
        return "tensor subclass"
    if weights_are_wanted(module, options):
        return "output_attentions"
    if reason := unfit_arguments(eager, variant, module.training, operands, options):
        return reason
    mode = module.training, bool(options.get("dropout"))
    is_usual = eager.is_usual.get(mode)
    if is_usual is None:
        if not (query.is_cpu or query.is_cuda):
            return "device"
        if not (query.ndim == key.ndim == value.ndim == 4 and query.numel() and key.numel()):
            return "shape"
        is_usual = eager.is_usual[mode] = computes_usual_attention(
            eager, module, (query, key, value), mask is not None, options
        )
    return None if is_usual else "own formula"


def _name_refusal(query: Tensor, key: Tensor, value: Tensor) -> str:
    """Returns the reason under which `stats()` counts a call that the library refused."""
    if not query.is_cpu:
        return "device"
    return "shape" if query.dtype in DTYPES and query.dtype is key.dtype is value.dtype else "dtype"
