"""Passes a model's q, k and v to `attention`, without dequantising a quantised cache."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch

from splitcore._attention import attention
from splitcore._quantized import wrap_codes
from splitcore._torch.autograd import drop_in_attention
from splitcore._torch.copies import copy_mask
from splitcore._transformers.lazy import compact_form, dense_form
from splitcore._transformers.quantized_buffer import StoredTokens, index_of


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    """Calls `attention` on a model's tensors, and returns the result in transformers' layout.

    The operands are [batch, heads, tokens, width], and the result is [batch, queries, heads,
    width]. `keywords` are those of `attention`. They include `layout` only for packed documents.

    Quantised keys and values are read in place if both are lazy tensors (see lazy.py) that no
    PyTorch operator has yet dequantised, and the values have no outlier channels.
    """
    if "layout" in keywords:
        return _attend_dense(attention, query, key, value, keywords)
    # The result must be contiguous in "bshd" order. With one query, "bhsd" is the same in memory,
    # so we transpose only the result, and not q, k and v. Each transpose slows a decode step.
    is_one_token = query.shape[2] == 1
    if is_one_token and type(key) is type(value) is torch.Tensor:
        return cast("torch.Tensor", attention(query, key, value, **keywords)).transpose(1, 2)
    k, v = compact_form(key), compact_form(value)
    if not (isinstance(k, StoredTokens) and isinstance(v, StoredTokens) and v.exact is None):
        return _attend_dense(attention, query, key, value, keywords)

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


def attend_in_training(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **keywords: Any
) -> torch.Tensor:
    """Like `attend`, for a call with gradients or dropout. Quantised tokens are dequantised."""
    return _attend_dense(drop_in_attention, query, key, value, keywords)


def safe_to_save(tokens: torch.Tensor) -> torch.Tensor:
    """Returns a model's keys or values as a plain tensor that the backward pass can rely on.

    A static cache hands out its own memory, and the next forward call overwrites it. So a tensor
    that has been written in place is copied, as is one from inference mode, which autograd refuses.
    """
    tokens = dense_form(tokens)
    return tokens.clone() if tokens.is_inference() or tokens._version else tokens


def with_copied_masks(keywords: dict[str, Any]) -> dict[str, Any]:
    """Returns keywords of `attention` whose bias and `keep` mask the program cannot overwrite."""
    copied, bias, mask = dict(keywords), keywords.get("bias"), keywords.get("mask")
    if bias is not None:
        copied["bias"] = copy_mask(bias)
    if mask is not None and mask.keep is not None:
        copied["mask"] = replace(mask, keep=copy_mask(mask.keep))
    return copied


def _attend_dense(
    run: Callable[..., Any],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    keywords: dict[str, Any],
) -> torch.Tensor:
    """Calls `run`, which takes the arguments of `attention`, on plain tensors."""
    q, (k, v) = query.transpose(1, 2), dense_pair(key, value)
    if "layout" not in keywords:
        return cast("torch.Tensor", run(q, k, v, layout="bshd", **keywords))
    out = run(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **keywords)
    return cast("torch.Tensor", out.unflatten(0, q.shape[:2]))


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
