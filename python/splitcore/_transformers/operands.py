"""Passes a model's q, k and v to `attention`, without dequantising a quantised cache."""

from typing import Any, cast

import torch

from splitcore._attention import attention
from splitcore._quantized import wrap_codes
from splitcore._transformers.lazy import compact_form, dense_form
from splitcore._transformers.quantized_buffer import StoredTokens, index_of


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    """Calls `attention` on a model's tensors, and returns the result in transformers' layout.

    The operands are [batch, heads, tokens, width], and the result is [batch, queries, heads,
    width]. `keywords` are those of `attention`, apart from `layout`.

    Quantised keys and values are read in place if both are lazy tensors (see lazy.py) that no
    PyTorch operator has yet dequantised, and the values have no outlier channels.
    """
    # The result must be contiguous in "bshd" order. With one query, "bhsd" is the same in memory,
    # so we transpose only the result, and not q, k and v. Each transpose slows a decode step.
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
        # Pass the keys' outlier channels (see large_columns.py) as `qk_extra`, so that their
        # products are added to each score before the soft cap and the softmax.
        q_exact, k_exact = _query_columns(query, k.columns), k.exact.to(query.dtype)
        keywords["qk_extra"] = laid_out(q_exact), laid_out(k_exact)
        # Set the scale here. The default, 1 / sqrt(head_dim), would add the width of `qk_extra` to
        # k's width, which already includes those channels.
        if keywords.get("scale") is None:
            keywords["scale"] = k.width**-0.5
    k, v = (wrap_codes(laid_out(x.codes), laid_out(x.scales), x.format, x.width) for x in (k, v))
    out = attention(laid_out(query), k, v, layout="bhsd" if is_one_token else "bshd", **keywords)
    return cast("torch.Tensor", out.transpose(1, 2) if is_one_token else out)


def _query_columns(query: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """Gathers from each query head its KV head's outlier channels. `columns` is [kv_heads, n]."""
    batch, heads, queries, width = query.shape
    if heads % len(columns):
        raise ValueError(f"q has {heads} heads; expected a multiple of k's {len(columns)}")
    grouped = query.reshape(batch, len(columns), -1, width)
    return grouped.gather(3, index_of(columns, grouped)).view(batch, heads, queries, -1)


def compact_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[Any, Any] | None:
    """Returns the `LazyTensor.compact` of `key` and `value`, or None unless both are still lazy."""
    k, v = compact_form(key), compact_form(value)
    return None if k is None or v is None else (k, v)


def dense_pair(key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `key` and `value` as plain tensors, transposed to [batch, tokens, heads, width]."""
    return dense_form(key).transpose(1, 2), dense_form(value).transpose(1, 2)
