"""The attention function that transformers' models call.

Its result is that of the model's own eager function, up to rounding. A call that the kernel cannot
serve goes to the eager function, and `stats()` counts it under the reason.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._attention import attention
from splitcore._graphs import outside_graphs
from splitcore._refusals import is_refusal
from splitcore._torch.context import unfit_context
from splitcore._transformers import calls, paged
from splitcore._transformers.eager import Eager, computes_usual_attention, eager_of
from splitcore._transformers.masks import additive_form, read_mask
from splitcore._transformers.operands import attend, compact_pair, dense_pair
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
            out = _serve(eager, query, key, value, mask, step, options)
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

    The first time that a module's call passes the other checks, this also tests whether its eager
    function is the usual formula. `eager.is_usual` remembers the answer.
    """
    if reason := unfit_context():
        return reason
    if type(query) is not Tensor and type(query) is not torch.nn.Parameter:
        return "tensor subclass"
    if torch.is_grad_enabled():
        inputs = query, key, value, mask, options.get("position_bias"), options.get("s_aux")
        if any(x is not None and x.requires_grad for x in inputs):
            return "gradients"
    if module.training and options.get("dropout"):
        return "dropout"
    if weights_are_wanted(module, options):
        return "output_attentions"
    if not eager.other_keywords.isdisjoint(options):
        for name, option in options.items():
            if option is not None and name in eager.other_keywords:
                return name
    if eager.is_usual is None:
        if not (query.is_cpu or query.is_cuda):
            return "device"
        if not (query.ndim == key.ndim == value.ndim == 4 and query.numel() and key.numel()):
            return "shape"
        operands = query, key, value
        eager.is_usual = computes_usual_attention(
            eager, module, operands, mask is not None, options
        )
    return None if eager.is_usual else "own formula"


def _name_refusal(query: Tensor, key: Tensor, value: Tensor) -> str:
    """Returns the reason under which `stats()` counts a call that the library refused."""
    if not query.is_cpu:
        return "device"
    return (
        "shape" if query.dtype in _DTYPES and query.dtype is key.dtype is value.dtype else "dtype"
    )


def _serve(
    eager: Eager,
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
    scoring = {} if width and scale == width**-0.5 else {"scale": scale}
    if eager.applies_softcap:
        scoring["softcap"] = options.get("softcap")
    if eager.applies_sinks:
        scoring["sinks"] = options.get("s_aux")
    bias = options.get("position_bias") if eager.applies_position_bias else None

    if step is not None:
        return _attend_varlen(step, query, key, value, **scoring)

    batch, _, keys, _ = key.shape
    if query_batch == 1 != batch:  # A model may use one set of learned queries for the whole batch.
        query = query.expand(batch, -1, -1, -1)
    keywords, empty_rows = read_mask(mask, bias, (batch, 1, queries, keys))
    out = attend(query, key, value, **scoring, **keywords)
    # Make empty rows match eager's. With sinks they already do: the sink has all the weight, so
    # both give 0.
    if empty_rows is not None and scoring.get("sinks") is None:
        _fill_with_mean_value(out, empty_rows.expand(batch, heads, queries), value)
    return out


def _fill_with_mean_value(out: Tensor, rows: Tensor, value: Tensor) -> None:
    """Overwrites the output of each query that sees no key with the mean of the values.

    The kernel gives such a query 0. Eager attention hides a key by adding the lowest finite number,
    which swamps the score. If every key is hidden they all weigh the same, so eager gives the mean.

    `rows` is boolean [batch, heads, queries], and marks those queries.
    """
    mean = value.mean(2).repeat_interleave(out.shape[2] // value.shape[1], 1)
    torch.where(rows.mT[..., None], mean[:, None].to(out.dtype), out, out=out)


def _attend_varlen(
    step: paged.Step, query: Tensor, key: Tensor, value: Tensor, **scoring: Any
) -> Tensor:
    """Runs one layer's attention for a step of `generate_batch`.

    The sequences lie end to end on the token axis. Any padding after them gets an output of 0.
    """
    queries, keys = sum(step.q_lens), sum(step.kv_lens)
    pools = compact_pair(key, value)
    k, v = pools or (tokens[0, :keys] for tokens in dense_pair(key, value))
    q = query[0, :, :queries].transpose(0, 1)
    out = attention(q, k, v, **scoring, **step.keywords(paged=pools is not None))
    return pad(out[None], (0, 0, 0, 0, 0, query.shape[2] - queries))
