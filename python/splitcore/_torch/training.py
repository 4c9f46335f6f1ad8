"""Serves the calls of `scaled_dot_product_attention` that need gradients or dropout.

PyTorch's own operators bring the operands to four axes, so autograd sums the gradients over any
axes that broadcast.
"""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from splitcore._tensor_checks import any_requires_gradients
from splitcore._torch.autograd import drop_in_attention
from splitcore._torch.broadcast import (
    Shape,
    expand_leading,
    is_fused_kernel_enabled,
    mask_keywords,
    pytorch_would_fuse,
    with_common_heads,
)
from splitcore._torch.copies import copy_mask, copy_operand
from splitcore._torch.define_attention import define_attention
from splitcore._torch.ops import ATTENTION_PARAMETERS, attention_gradients, run_attention
from splitcore._torch.saved_call import Options
from splitcore._torch.stats import count_call


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any_requires_gradients(q, k, v, mask)


def attend_in_training(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    leading: Shape,
    causal: bool,
    scale: float | None,
    dropout: float,
    batch_invariant: bool,
) -> Tensor:
    """Runs attention on operands that `leading_shape` has accepted, as one 4-D call."""
    shape = (*leading, q.shape[-2], v.shape[-1])
    is_fused = (
        dropout == 0
        and (mask is None or not mask.requires_grad)
        and pytorch_would_fuse(q, k, v, mask, shape)
        and (is_dynamo_compiling() or is_fused_kernel_enabled())
    )
    # A program may overwrite what PyTorch does not save. Its unfused path saves tensors that it
    # computed from the operands and the mask. Its fused path saves a converted boolean mask.
    if not is_dynamo_compiling() and needs_gradients(q, k, v, mask):
        if not is_fused:
            q, k, v = copy_operand(q), copy_operand(k), copy_operand(v)
        if mask is not None and (not is_fused or mask.dtype is torch.bool):
            mask = copy_mask(mask)
    q4, k, v, mask = _with_four_axes(q, k, v, mask, leading)
    options = {"scale": scale, "dropout": dropout, "batch_invariant": batch_invariant}
    # Models pass views of [batch, tokens, heads, width]. Given in that layout, the result and the
    # gradients have that order in memory too, and neither we nor the model need to copy them.
    if q4.stride(1) < q4.stride(2):
        q4, k, v = q4.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = _attend(q4, k, v, mask, "bshd", causal, options).transpose(1, 2)
    else:
        out = _attend(q4, k, v, mask, "bhsd", causal, options)
    if len(shape) != 4:
        out = out.view(shape)
    if is_fused:
        return out if _has_order_of(out, q) else torch.empty_like(q).copy_(out)
    # PyTorch's unfused path gives a contiguous result and does not save it, so a program may change
    # it in place. Our backward pass reads the result, so the program gets a copy.
    if out.requires_grad:
        return out.clone(memory_format=torch.contiguous_format)
    return out.contiguous()


def _with_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, leading: Shape
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Returns the operands as [batch, heads, tokens, width], and a mask that broadcasts to them.

    Several batch axes are flattened into one, which copies an operand that broadcasts along only
    some of them.
    """
    *batch, heads = (1,) * (2 - len(leading)) + tuple(leading)
    q = expand_leading(q, *batch, heads)
    k, v = with_common_heads(k, v, batch)
    if len(batch) == 1:
        return q, k, v, mask
    if mask is not None and mask.ndim > 3:
        is_shared = math.prod(mask.shape[:-3]) == 1
        mask = mask if is_shared else mask.expand(*batch, -1, -1, -1)
        mask = mask.flatten(0, -4)
    return q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4), mask


def _has_order_of(out: Tensor, q: Tensor) -> bool:
    """Whether the axes of `out` lie in memory in q's order. Both have one shape, of 3 or 4 axes."""
    ours, theirs, shape = out.stride(), q.stride(), q.shape
    for a, b in ((0, 1), (0, 2), (1, 2)) if len(shape) == 4 else ((0, 1),):
        if shape[a] > 1 and shape[b] > 1 and (ours[a] > ours[b]) != (theirs[a] > theirs[b]):
            return False
    return True


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    layout: str,
    causal: bool,
    options: Options,
) -> Tensor:
    """Makes the 4-D call, counts it as served, and returns its result."""
    if is_dynamo_compiling():
        is_boolean = mask is not None and mask.dtype is torch.bool
        keep, bias = (mask, None) if is_boolean else (None, mask)
        band = {"right": 0 if causal else None, "align": "top_left"}
        out, _ = _counted_operator(q, k, v, layout, **band, keep=keep, bias=bias, **options)
        return cast(Tensor, out)
    masking = mask_keywords(mask, causal)
    out = drop_in_attention(q, k, v, layout=layout, **options, **masking)
    count_call(None)
    return cast(Tensor, out)


def _run_and_count(*arguments: Any) -> Any:
    results = run_attention(*arguments)
    count_call(None)
    return results


# `torch.ops.splitcore.attention` for compiled code, which counts a served call each time it runs.
_counted_operator = define_attention(
    "_sdpa_in_training", ATTENTION_PARAMETERS, _run_and_count, attention_gradients
)
