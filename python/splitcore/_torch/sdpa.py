"""Decides which calls of `scaled_dot_product_attention` we serve, and passes on the rest."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from splitcore._arrays import TorchKind
from splitcore._graphs import outside_graphs
from splitcore._native import MAX_HEADS, MAX_WIDTH, sdpa_if_plain
from splitcore._refusals import is_refusal
from splitcore._torch import patch_options
from splitcore._torch.broadcast import (
    Shape,
    allocate_result,
    attend,
    is_fused_kernel_enabled,
    leading_shape,
)
from splitcore._torch.context import in_hidden_training, unfit_context
from splitcore._torch.define import define
from splitcore._torch.patch_options import exact_in_training
from splitcore._torch.stats import count_call
from splitcore._torch.training import attend_in_training, needs_gradients

stock: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MAX_SCALE = torch.finfo(torch.float32).max
_MAX_DROPOUT = 1 - 2**-24  # The largest float32 below 1.
_SHORTCUTS = TorchKind(torch).shortcuts


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `torch.nn.functional.scaled_dot_product_attention` on splitcore's kernels.

    A call that needs something that splitcore does not offer, such as float64, is passed on to
    PyTorch. So is an invalid call, which then raises PyTorch's own error. `stats()` counts the
    calls that were served and those that were passed on. The options of an active `patch()` apply.
    """
    compute, is_invariant = patch_options.current
    is_int8 = compute == "int8"
    reason = unfit_context() or _unfit_options(attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if is_int8 and reason is None:
        reason = _unfit_for_int8(query, key, value, attn_mask, dropout_p)
    if reason is None and dropout_p == 0 and not is_dynamo_compiling():
        out = _try_fast_path(
            query, key, value, attn_mask, is_causal, scale, enable_gqa, is_int8, is_invariant
        )
        if out is not None:
            count_call(None)
            return _for_chosen_back_end(out)

    q, k, v, mask = query, key, value, attn_mask
    reason = reason or unfit_tensors(q, k, v, mask)
    if reason is None:
        if torch.is_autocast_enabled("cpu"):
            q, k, v, mask = autocast(q), autocast(k), autocast(v), autocast(mask)
        mask_shape = None if mask is None else mask.shape
        leading = leading_shape(q.shape, k.shape, v.shape, mask_shape, enable_gqa)
        reason = unfit_dtypes(q, k, v, mask) or unfit_sizes(q, v, leading)
        if reason is None and leading is not None:
            call = q, k, v, mask, leading, is_causal, scale
            if dropout_p != 0 or needs_gradients(q, k, v, mask):
                return attend_in_training(*call, float(dropout_p), is_invariant)
            if is_dynamo_compiling():
                return _serve_compiled(*call, compute, is_invariant)
            return _for_chosen_back_end(_serve(*call, compute, is_invariant))

    out = stock(
        query,
        key,
        value,
        attn_mask,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    count_call(reason)
    return out


@outside_graphs
def _try_fast_path(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    causal: bool,
    scale: float | None,
    grouped: bool,
    is_int8: bool,
    is_invariant: bool,
) -> Tensor | None:
    """Serves a plain 4-D call with few checks in Python, or returns None if it cannot.

    The remaining checks are left to C++, where they take less time. If C++ declines or refuses the
    call, the general path either broadcasts the operands or finds the reason to pass it on.
    """
    if type(q) is not Tensor or not q.is_cpu or torch.is_autocast_enabled("cpu"):
        return None
    try:
        out: Tensor | None = sdpa_if_plain(
            _SHORTCUTS,
            q,
            k,
            v,
            mask,
            causal,
            scale,
            grouped,
            is_int8,
            is_invariant,
            allocate_result,
        )
    # Sparse and nested tensors raise RuntimeError.
    except (ValueError, TypeError, RuntimeError) as error:
        if not is_refusal(error):
            raise
        return None
    return out


def _for_chosen_back_end(out: Tensor) -> Tensor:
    """Makes `out` contiguous if `sdpa_kernel` has turned fusion off, as PyTorch's result is."""
    return out if is_fused_kernel_enabled() else out.contiguous()


def unfit_tensors(q: Any, k: Any, v: Any, mask: Any) -> str | None:
    return unfit_tensors_among((q, k, v) if mask is None else (q, k, v, mask), PLAIN_TYPES)


def unfit_tensors_among(tensors: Sequence[Any], types: tuple[type, ...]) -> str | None:
    """Returns the reason why one of `tensors` is not a dense CPU tensor of one of `types`."""
    for x in tensors:
        if type(x) not in types:
            return "tensor subclass"
        if not x.is_cpu:
            return "device"
        if x.is_nested or x.layout is not torch.strided:
            return "layout"
    return None


def _unfit_options(mask: Any, dropout: Any, causal: Any, scale: Any, grouped: Any) -> str | None:
    if dropout != 0 and not _is_servable_dropout(dropout):
        return "dropout"
    if type(causal) is not bool or type(grouped) is not bool or (causal and mask is not None):
        return "arguments"
    return None if scale is None else unfit_scale(scale)


def _unfit_for_int8(q: Any, k: Any, v: Any, mask: Any, dropout: Any) -> str | None:
    """Keeps training out of the 8-bit mode, which has no gradient.

    Both runs of a checkpointed layer must go to PyTorch, or they would drop different weights and
    give different results. Compiled code makes the last test when it runs, in `_serve_in_graph`.
    """
    if reason := unfit_tensors(q, k, v, mask):
        return reason
    if needs_gradients(q, k, v, mask):
        return "gradients"
    if dropout != 0:
        return "dropout"
    return "gradients" if not is_dynamo_compiling() and in_hidden_training() else None


def unfit_scale(scale: Any) -> str | None:
    if scale is None:
        return None
    is_number = isinstance(scale, (float, Real))
    return None if is_number and -_MAX_SCALE <= scale <= _MAX_SCALE else "arguments"


def _is_servable_dropout(dropout: Any) -> bool:
    is_number = isinstance(dropout, (float, Real))
    return is_number and bool(0 < dropout <= _MAX_DROPOUT)


def unfit_dtypes(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    dtype = q.dtype
    if dtype not in _DTYPES or k.dtype is not dtype or v.dtype is not dtype:
        return "dtype"
    return None if mask is None or mask.dtype in (torch.bool, torch.float32, dtype) else "dtype"


def unfit_sizes(q: Tensor, v: Tensor, leading: Shape | None) -> str | None:
    if leading is None or not (0 < q.shape[-1] <= MAX_WIDTH and 0 < v.shape[-1] <= MAX_WIDTH):
        return "shape"
    for size in leading:
        if not 0 < size <= MAX_HEADS:
            return "shape"
    return None


def autocast(x: Any) -> Any:
    """Converts an argument as CPU autocast would for PyTorch's own function."""
    if x is None or not x.is_floating_point() or x.dtype is torch.float64:
        return x
    return x.to(torch.get_autocast_dtype("cpu"))


def _serve(*arguments: Any) -> Tensor:
    out = attend(*arguments)
    count_call(None)
    return out


def _serve_in_graph(*arguments: Any) -> Tensor:
    *call, compute, is_invariant = arguments
    return _serve(*call, exact_in_training(compute), is_invariant)


# The operator that `torch.compile` puts in a graph.
_serve_compiled: Callable[..., Tensor] = define(
    "_sdpa(Tensor q, Tensor k, Tensor v, Tensor? mask, SymInt[] leading, bool causal, "
    "float? scale, str compute, bool batch_invariant) -> Tensor",
    _serve_in_graph,
    lambda *arguments: allocate_result(*arguments[:5]),
)
