"""Hands a model's queries, keys and values to `attention`, in whatever form the cache holds them."""

from typing import Any

import torch

from splitcore._attention import attention
from splitcore._transformers.lazy import compact_form, dense_form


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    """Takes [batch, heads, tokens, width], and returns [batch, queries, heads, width].

    `key` and `value` may be lazy. `keywords` are those of `attention`, apart from `layout`.
    """
    if query.shape[2] == 1 and type(key) is type(value) is torch.Tensor:
        # One token lies the same in either layout, and a decoding step notices each view.
        return attention(query, key, value, **keywords).transpose(1, 2)
    k, v = compact_pair(key, value) or dense_pair(key, value)
    return attention(query.transpose(1, 2), k, v, layout="bshd", **keywords)


def compact_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[Any, Any] | None:
    """Pools of pages or quantised tokens, each with its tokens before its heads."""
    k, v = compact_form(key), compact_form(value)
    return None if k is None or v is None else (k, v)


def dense_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Plain tensors of [batch, tokens, heads, width]."""
    return dense_form(key).transpose(1, 2), dense_form(value).transpose(1, 2)
