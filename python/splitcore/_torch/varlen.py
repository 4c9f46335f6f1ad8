"""Decides which calls of `varlen_attn` we serve, and passes on the rest."""

import sys
from importlib.util import find_spec
from numbers import Integral
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling

from splitcore._torch import patch_options
from splitcore._torch.context import unfit_context
from splitcore._torch.packed import band, heads_first
from splitcore._torch.sdpa import (
    PLAIN_TYPES,
    unfit_dtypes,
    unfit_scale,
    unfit_sizes,
    unfit_tensors_among,
)
from splitcore._torch.stats import count_call
from splitcore._torch.training import needs_gradients
from splitcore._torch.varlen_operator import varlen_operator

if TYPE_CHECKING:
    from torch.nn.attention.varlen import AuxRequest

PYTORCH_HAS_VARLEN = find_spec("torch.nn.attention.varlen") is not None

# The last two are a tracer's stand-ins. A direct call that is traced must give our operator,
# because PyTorch's does not run on the CPU.
_TENSOR_TYPES = (*PLAIN_TYPES, FakeTensor, FunctionalTensor)

# What each reason in `stats()` means.
_DETAILS = {
    "arguments": "scale is not a positive number, window_size is not a pair of integers, or "
    "cu_seq_k is None without both block_table and seqused_k",
    "device": "an input is not on the CPU",
    "dtype": "query, key and value are not all float32, all float16 or all bfloat16",
    "gradients": "an input requires gradients, and seqused_k and block_table are for inference",
    "layout": "an input is sparse or nested",
    "shape": "query, key and value do not fit together as [tokens, heads, head_dim], with pools of "
    "[pages, slots, heads, head_dim] beside a block_table, or they exceed splitcore's limits",
    "tensor subclass": "an input is not a plain tensor",
    "tracing": "it is being exported, or has fake tensors, under a patch",
}


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: "AuxRequest | None" = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Any:
    """Computes `torch.nn.attention.varlen.varlen_attn` on the CPU, with gradients.

    A call on another device is passed on to PyTorch, and so is an invalid one. `stats()` counts the
    calls of both kinds. The options of an active `patch()` apply.
    """
    q, k, v = query, key, value
    optional = [x for x in (cu_seq_k, seqused_k, block_table) if x is not None]
    reason = (
        _unfit_tracer(q)
        or unfit_tensors_among([q, k, v, cu_seq_q, *optional], _TENSOR_TYPES)
        or _unfit_options(cu_seq_k, scale, window_size, seqused_k, block_table)
        or unfit_dtypes(q, k, v, None)
        or _unfit_shapes(q, k, v, enable_gqa, block_table is not None)
    )
    is_training = reason is None and needs_gradients(q, k, v, None)
    if is_training and (seqused_k is not None or block_table is not None):
        reason = "gradients"
    if reason is not None:
        keywords = {
            "return_aux": return_aux,
            "scale": scale,
            "window_size": window_size,
            "enable_gqa": enable_gqa,
            "seqused_k": seqused_k,
            "block_table": block_table,
            "num_splits": num_splits,
        }
        return _pass_on(reason, (q, k, v, cu_seq_q, cu_seq_k, max_q, max_k), keywords)

    compute, is_invariant = patch_options.current
    options = "exact" if is_training else compute, is_invariant or num_splits == 1
    left, right = band(False, window_size)
    out, lse = varlen_operator(
        q, k, v, cu_seq_q, cu_seq_k, seqused_k, block_table, left, right, scale, *options
    )
    if q.stride(1) > q.stride(0) > 0:  # PyTorch's result has q's order of axes in memory.
        out = out.transpose(0, 1).contiguous().transpose(0, 1)
    return (out, heads_first(lse)) if return_aux is not None and return_aux.lse else out


def _unfit_tracer(q: Any) -> str | None:
    """Leaves export and fake tensors to PyTorch while a patch has replaced its function.

    That function works on them, so a program that exports or counts FLOPs must not change.
    """
    is_traced = unfit_context() == "tracing" if is_dynamo_compiling() else type(q) is FakeTensor
    if not (is_traced and PYTORCH_HAS_VARLEN):
        return None
    pytorch = sys.modules.get("torch.nn.attention.varlen")
    return "tracing" if pytorch is not None and pytorch.varlen_attn is varlen_attn else None


def _unfit_options(totals: Any, scale: Any, window: Any, used: Any, table: Any) -> str | None:
    if unfit_scale(scale) or (scale is not None and scale <= 0):
        return "arguments"
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        return "arguments"
    if not all(isinstance(side, (int, Integral, torch.SymInt)) for side in window):
        return "arguments"
    return "arguments" if totals is None and (used is None or table is None) else None


def _unfit_shapes(q: Tensor, k: Tensor, v: Tensor, grouped: bool, is_paged: bool) -> str | None:
    if q.ndim != 3 or k.ndim != (4 if is_paged else 3):
        return "shape"
    if k.shape[:-1] != v.shape[:-1] or k.shape[-1] != q.shape[-1]:
        return "shape"
    heads, kv_heads = q.shape[1], k.shape[-2]
    if kv_heads == 0 or (heads % kv_heads != 0 if grouped else heads != kv_heads):
        return "shape"
    return unfit_sizes(q, v, (heads,))


def _pass_on(reason: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    explanation = f"splitcore did not serve it for the reason {reason!r}: {_DETAILS[reason]}"
    if not PYTORCH_HAS_VARLEN:
        count_call(reason)
        raise NotImplementedError(
            f"This PyTorch has no varlen_attn for this call, and {explanation}"
        )
    from splitcore._torch.varlen_stock import call_stock  # Slow, as it imports Dynamo.

    try:
        results = call_stock(arguments, keywords)
    except NotImplementedError as refusal:
        if reason == "device":
            raise
        count_call(reason)
        message = f"PyTorch's varlen_attn cannot run this call, and {explanation}"
        raise NotImplementedError(message) from refusal
    count_call(reason)
    return results
