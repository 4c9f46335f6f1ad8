"""Passes a model's queries, keys and values to `attention`, without expanding a compact cache."""

from typing import Any, cast

import torch

from splitcore._attention import attention
from splitcore._quantized import wrap_codes
from splitcore._transformers.lazy import compact_form, dense_form
from splitcore._transformers.quantized_buffer import StoredTokens, index_of


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    """Calls `attention`, which reads quantised keys and values in place if both are still lazy.

    The operands are [batch, heads, tokens, width], and the result is [batch, queries, heads,
    width]. `keywords` are those of `attention`, apart from `layout`.
    """
    # The result must lie in memory as "bshd". With one query, a "bhsd" result does too, which saves
    # transposing the operands. Each such view slows a decode step.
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
        # The keys' exact columns (see large_columns.py) go in as `qk_extra`, so that their products
        # join each score before the soft cap and the softmax.
        q_exact, k_exact = _query_columns(query, k.columns), k.exact.to(query.dtype)
        keywords["qk_extra"] = laid_out(q_exact), laid_out(k_exact)
        # The default scale would count the exact columns twice, in k and in `qk_extra`.
        if keywords.get("scale") is None:
            keywords["scale"] = k.width**-0.5
    k, v = (wrap_codes(laid_out(x.codes), laid_out(x.scales), x.format, x.width) for x in (k, v))
    out = attention(laid_out(query), k, v, layout="bhsd" if is_one_token else "bshd", **keywords)
    return cast("torch.Tensor", out.transpose(1, 2) if is_one_token else out)


def _query_columns(query: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Gathers from each query head the exact columns of its KV head. `columns` is [kv_heads, n]."""
    batch, heads, queries, width = query.shape
    if heads % len(columns):
        raise ValueError(f"q has {heads} heads; expected a multiple of k's {len(columns)}")
    grouped = query.reshape(batch, len(columns), -1, width)
    return grouped.gather(3, index_of(columns, grouped)).view(batch, heads, queries, -1)


def compact_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[Any, Any] | None:
    """Returns the compact forms of `key` and `value`, or None if either has none."""
    k, v = compact_form(key), compact_form(value)
    return None if k is None or v is None else (k, v)


def dense_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `key` and `value` as plain tensors, transposed to [batch, tokens, heads, width]."""
    return dense_form(key).transpose(1, 2), dense_form(value).transpose(1, 2)
