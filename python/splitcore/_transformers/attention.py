"""The attention function that transformers' models call.

Its result and its gradients are those of the model's own eager function, up to rounding. A call
that the kernel cannot serve goes to the eager function, and `stats()` counts it under the reason.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._attention import attention
from splitcore._graphs import outside_graphs
from splitcore._refusals import is_refusal
from splitcore._tensor_checks import any_requires_gradients
from splitcore._torch.autograd import drop_in_attention
from splitcore._torch.context import unfit_context
from splitcore._transformers import calls, empty_rows, paged
from splitcore._transformers.eager import Eager, computes_usual_attention, eager_of
from splitcore._transformers.masks import additive_form, read_mask
from splitcore._transformers.operands import (
    attend,
    attend_in_training,
    compact_pair,
    dense_pair,
    safe_to_save,
    with_copied_masks,
)
from splitcore._transformers.selection import refuse_dropped_mask, with_selection
from splitcore._transformers.weights import weights_are_wanted

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@outside_graphs
def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *others: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Runs one attention call of `module`, on splitcore if it can and on the eager function if not.

    `query`, `key` and `value` are [batch, heads, tokens, width]. Returns the output, as [batch,
    queries, heads, width], and the attention weights, which are None when splitcore serves the
    call.
    """
    eager, mask = eager_of(module), attention_mask
    if eager.gives_indices_in_place_of_mask:
        mask = with_selection(module, query, key.shape[2], mask, options)
    elif mask is None and "block_indices" in options and "cache_position" in options:
        refuse_dropped_mask(module)
    # Only `generate_batch` passes `read_index`.
    step = paged.step_of(mask, options) if "read_index" in options else None

    reason = "arguments" if others else _unfit_call(eager, module, query, key, value, mask, options)
    if reason is None:
        try:
            out = _serve(eager, module, query, key, value, mask, step, options)
        # We leave the checks of dtypes and shapes to C++, which is faster, and catch its refusal.
        except (TypeError, ValueError) as error:
            if not is_refusal(error):
                raise
            reason = _name_refusal(query, key, value)
        else:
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
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    options: dict[str, Any],
) -> str | None:
    """Returns the reason why this call must go to the eager function, or None if there is none.

    The first time that a module's call passes the other checks in each mode, this also tests
    whether its eager function is the usual formula. `eager.is_usual` remembers the answer.
    """
    if reason := unfit_context():
        return reason
    if type(query) is not Tensor and type(query) is not torch.nn.Parameter:
        return "tensor subclass"
    if torch.is_grad_enabled():
        if any_requires_gradients(options.get("scaling"), options.get("softcap")):
            return "gradients"
        if not query.is_cpu and _needs_gradients(query, key, value, mask, options):
            return "device"
    dropout = options.get("dropout")
    if dropout and module.training and not (query.is_cpu and 0 < dropout < 1):
        return "dropout"
    if weights_are_wanted(module, options):
        return "output_attentions"
    if not eager.other_keywords.isdisjoint(options):
        for name, option in options.items():
            if option is not None and name in eager.other_keywords:
                return name
    mode = module.training, bool(dropout)
    is_usual = eager.is_usual.get(mode)
    if is_usual is None:
        if not (query.is_cpu or query.is_cuda):
            return "device"
        if not (query.ndim == key.ndim == value.ndim == 4 and query.numel() and key.numel()):
            return "shape"
        operands = query, key, value
        is_usual = eager.is_usual[mode] = computes_usual_attention(
            eager, module, operands, mask is not None, options
        )
    return None if is_usual else "own formula"


def _needs_gradients(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> bool:
    """Whether any input of the kernel requires a gradient."""
    return any_requires_gradients(
        query, key, value, mask, options.get("position_bias"), options.get("s_aux")
    )


def _name_refusal(query: Tensor, key: Tensor, value: Tensor) -> str:
    """Returns the reason under which `stats()` counts a call that the library refused."""
    if not query.is_cpu:
        return "device"
    return (
        "shape" if query.dtype in _DTYPES and query.dtype is key.dtype is value.dtype else "dtype"
    )


def _serve(
    eager: Eager,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    step: paged.Step | None,
    options: dict[str, Any],
) -> Tensor:
    """Runs the call on splitcore, with only the options that the eager function would apply."""
    if not (query.dtype is key.dtype is value.dtype) and torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    query_batch, heads, queries, width = query.shape
    scale = options.get("scaling")
    # Each keyword given to `attention` slows a decode step, so a default scale is left out.
    scoring: dict[str, Any] = {} if width and scale == width**-0.5 else {"scale": scale}
    if eager.applies_softcap:
        scoring["softcap"] = options.get("softcap")
    if eager.applies_sinks:
        scoring["sinks"] = options.get("s_aux")
    bias = options.get("position_bias") if eager.applies_position_bias else None
    if module.training and options.get("dropout"):
        scoring["dropout"] = options["dropout"]
    has_gradients = torch.is_grad_enabled() and _needs_gradients(query, key, value, mask, options)
    if has_gradients:
        key, value = safe_to_save(key), safe_to_save(value)
    needs_training_call = has_gradients or "dropout" in scoring

    if step is not None:
        kernel = drop_in_attention if needs_training_call else attention
        return _attend_varlen(kernel, step, query, key, value, **scoring)

    batch, _, keys, _ = key.shape
    if query_batch == 1 != batch:  # A model may use one set of learned queries for the whole batch.
        query = query.expand(batch, -1, -1, -1)
    # Reentrant checkpointing runs a layer without gradients, and again with them. Both runs must
    # treat the mask alike, so the module's mode counts too.
    trains = has_gradients or module.training
    keywords, empty = read_mask(mask, bias, (batch, 1, queries, keys), trains)
    if has_gradients:
        keywords = with_copied_masks(keywords)
    if needs_training_call:
        out = attend_in_training(query, key, value, **scoring, **keywords)
    else:
        out = attend(query, key, value, **scoring, **keywords)
        if empty is None:
            return out

    # Make empty rows match eager's. With sinks they already do: the sink has all the weight, so
    # both give 0.
    if empty is not None and scoring.get("sinks") is None:
        empty = empty.expand(batch, heads, queries)
        if has_gradients:
            operands = query, key, value
            return empty_rows.with_mean_value(out, empty, operands, keywords.get("bias"), scoring)
        empty_rows.fill_with_mean_value(out, empty, value)
    # Eager does not save its result, so a model or a hook may change it in place. Our backward pass
    # reads the result, so the model gets a copy.
    return out.clone() if has_gradients else out


def _attend_varlen(
    kernel: Callable[..., Any],
    step: paged.Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **scoring: Any,
) -> Tensor:
    """Runs one layer's attention for a step of `generate_batch`.

    `kernel` takes the arguments of `attention`. The sequences lie end to end on the token axis. Any
    padding after them gets an output of 0.
    """
    queries, keys = sum(step.q_lens), sum(step.kv_lens)
    pools = compact_pair(key, value)
    k, v = pools or (tokens[0, :keys] for tokens in dense_pair(key, value))
    q = query[0, :, :queries].transpose(0, 1)
    out = kernel(q, k, v, **scoring, **step.keywords(paged=pools is not None))
    return pad(out[None], (0, 0, 0, 0, 0, query.shape[2] - queries))
