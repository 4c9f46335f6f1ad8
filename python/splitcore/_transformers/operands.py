"""Hands a model's queries, keys and values to `attention`, in the form that the cache holds."""

from typing import Any, cast

import torch

from splitcore._attention import attention
from splitcore._quantized import wrap_codes
from splitcore._transformers.lazy import compact_form, dense_form
from splitcore._transformers.quantized_buffer import StoredTokens, index_of


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    """Takes [batch, heads, tokens, width], and returns [batch, queries, heads, width].

    `key` and `value` may be lazy. `keywords` are those of `attention`, apart from `layout`.
    """
    # One token lies the same in either layout, and each view slows a decoding step.
    is_one_token = query.shape[2] == 1
    if is_one_token and type(key) is type(value) is torch.Tensor:
        return cast("torch.Tensor", attention(query, key, value, **keywords)).transpose(1, 2)
    k, v = compact_form(key), compact_form(value)
    if not (isinstance(k, StoredTokens) and isinstance(v, StoredTokens) and v.exact is None):
        out = attention(query.transpose(1, 2), *dense_pair(key, value), layout="bshd", **keywords)
        return cast("torch.Tensor", out)

    def laid_out(tokens: torch.Tensor) -> torch.Tensor:
        return tokens if is_one_token else tokens.transpose(1, 2)

    if k.exact is not None and k.columns is not None:
        # The exact columns add their share of each score before the soft cap and the softmax.
        q_exact, k_exact = _query_columns(query, k.columns), k.exact.to(query.dtype)
        keywords["qk_extra"] = laid_out(q_exact), laid_out(k_exact)
        if keywords.get("scale") is None:  # The default would count those columns twice.
            keywords["scale"] = k.width**-0.5
    k, v = (wrap_codes(laid_out(x.codes), laid_out(x.scales), x.format, x.width) for x in (k, v))
    out = attention(laid_out(query), k, v, layout="bhsd" if is_one_token else "bshd", **keywords)
    return cast("torch.Tensor", out.transpose(1, 2) if is_one_token else out)


def _query_columns(query: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Takes from each query head the `columns` of the key head that it reads."""
    batch, heads, queries, width = query.shape
    if heads % len(columns):
        raise ValueError(f"q has {heads} heads; expected a multiple of k's {len(columns)}")
    grouped = query.reshape(batch, len(columns), -1, width)
    return grouped.gather(3, index_of(columns, grouped)).view(batch, heads, queries, -1)


def compact_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[Any, Any] | None:
    """The compact forms of both, such as their pools of pages, or None if either has none."""
    k, v = compact_form(key), compact_form(value)
    return None if k is None or v is None else (k, v)


def dense_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Plain tensors of [batch, tokens, heads, width]."""
    return dense_form(key).transpose(1, 2), dense_form(value).transpose(1, 2)
