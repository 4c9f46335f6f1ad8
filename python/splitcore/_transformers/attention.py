"""The attention function that transformers' models call."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import pad

from splitcore._attention import attention
from splitcore._mask import Mask
from splitcore._transformers import paged
from splitcore._transformers.lazy import compact_form, dense_form
from splitcore._transformers.operands import attend, compact_pair, dense_pair

# Keywords that would change the result, and that we cannot honour.
_REFUSED = ("indices", "block_indices", "head_mask", "sinks")


def attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, width], and returns [batch, queries, heads, width]."""
    if torch.compiler.is_dynamo_compiling():  # Only then, since the wrapper is slow.
        return _untraced(module, query, key, value, attention_mask, dropout, scaling, **options)
    _refuse_unsupported(dropout, options)
    if not (query.dtype is key.dtype is value.dtype) and torch.is_autocast_enabled("cpu"):
        query, key, value = (x.to(torch.get_autocast_dtype("cpu")) for x in (query, key, value))
    scoring: dict[str, Any] = {
        "scale": scaling,
        "softcap": options.get("softcap"),
        "sinks": options.get("s_aux"),
    }

    if "read_index" in options:  # From generate_batch.
        step = paged.step_of(attention_mask, options)
        return _attend_packed(step, query, key, value, scoring), None

    batch, _, keys, _ = key.shape
    query_batch, _, queries, _ = query.shape
    if query_batch != batch:  # Learned queries come with a batch of 1.
        query = query.expand(batch, -1, -1, -1)
    keywords = _mask_keywords(module, attention_mask, (batch, 1, queries, keys), options)
    return attend(query, key, value, **scoring, **keywords), None


_untraced: Callable[..., tuple[torch.Tensor, None]] = torch.compiler.disable(attention_forward)


def _attend_packed(
    step: paged.Step,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scoring: dict[str, Any],
) -> torch.Tensor:
    """The sequences lie end to end, and may be followed by padding."""
    queries, keys = sum(step.q_lens), sum(step.kv_lens)
    pools = compact_pair(key, value)
    k, v = pools or (tokens[0, :keys] for tokens in dense_pair(key, value))
    q = query[0, :, :queries].transpose(0, 1)
    out = attention(q, k, v, **scoring, **step.keywords(paged=pools is not None))
    return pad(out[None], (0, 0, 0, 0, 0, query.shape[2] - queries))


def _refuse_unsupported(dropout: float, options: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(f"dropout is {dropout}; expected 0, as after model.eval()")
    if options.get("output_attentions"):
        raise ValueError("output_attentions needs the scores, which only 'eager' attention stores")
    for name in _REFUSED:
        if options.get(name) is not None:
            raise ValueError(
                f"this model passes {name}, which splitcore cannot honour; use 'eager'"
            )


def _mask_keywords(
    module: torch.nn.Module,
    mask: torch.Tensor | None,
    shape: tuple[int, int, int, int],
    options: dict[str, Any],
) -> dict[str, Any]:
    """`shape` is that of a mask made for this call: [batch, 1, queries, keys]."""
    bias = options.get("position_bias")
    if mask is None:
        return {"mask": _implied_mask(module, shape[2], options), "bias": bias}
    structure = compact_form(mask)
    if structure is not None and mask.shape == shape:
        return {**structure, "bias": bias}
    mask = dense_form(mask)
    if mask.dtype == torch.bool:
        return {"mask": Mask(keep=mask), "bias": bias}
    return {"bias": mask if bias is None else bias + mask}


def _implied_mask(module: torch.nn.Module, queries: int, options: dict[str, Any]) -> Mask:
    """With no mask, a causal module's one query is the newest, and several are the first."""
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", False)  # As under eager, which then masks nothing.
    window = options.get("sliding_window")
    left = None if window is None else window - 1
    return Mask(left, 0 if causal else left, "bottom_right" if queries == 1 else "top_left")
