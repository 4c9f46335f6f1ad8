"""The attention function that transformers' models call."""

from typing import Any

import torch

from splitcore._attention import attention
from splitcore._mask import Mask
from splitcore._transformers.masks import LazyMask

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
    _refuse_unsupported(dropout, options)
    mask, bias = None, options.get("position_bias")
    if isinstance(attention_mask, LazyMask) and attention_mask.dense is not None:
        attention_mask = attention_mask.dense  # The model may have changed it.
    if attention_mask is None:
        mask = _implied_mask(module, query.shape[2], options)
    elif isinstance(attention_mask, LazyMask):
        mask = attention_mask.structure
    elif attention_mask.dtype == torch.bool:
        mask = Mask(keep=attention_mask)
    else:
        bias = attention_mask if bias is None else bias + attention_mask

    if len(query) != len(key):  # Learned queries come with a batch of 1.
        query = query.expand(len(key), -1, -1, -1)
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        layout="bshd",
        scale=scaling,
        mask=mask,
        bias=bias,
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
    )
    return out, None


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


def _implied_mask(module: torch.nn.Module, queries: int, options: dict[str, Any]) -> Mask:
    """With no mask, a causal module's one query is the newest, and several are the first."""
    causal = options.get("is_causal")
    if causal is None:
        causal = getattr(module, "is_causal", True)
    window = options.get("sliding_window")
    left = None if window is None else window - 1
    return Mask(left, 0 if causal else left, "bottom_right" if queries == 1 else "top_left")
