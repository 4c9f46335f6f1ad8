"""Runs attention on PyTorch's shapes, which have any number of leading axes that broadcast."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitcore._attention import attention
from splitcore._mask import Mask

Shape = Sequence[int]

_CAUSAL = Mask.causal("top_left")


def _pytorch_fuses(q_shape: Shape, kv_shape: Shape) -> bool:
    """Whether PyTorch would choose its fused CPU kernel for operands of these shapes."""
    q, kv = (torch.empty(shape, device="cpu") for shape in (q_shape, kv_shape))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        choice = torch._fused_sdp_choice(q, kv, kv, enable_gqa=q_shape != kv_shape)
    return bool(choice == SDPBackend.FLASH_ATTENTION.value)


# Whether this PyTorch fuses grouped heads and 3-D inputs, which older versions do not.
# `allocate_result` depends on it, because the fused and unfused paths give different strides.
_FUSES_GROUPED_HEADS = _pytorch_fuses((1, 2, 1, 8), (1, 1, 1, 8))
_FEWEST_FUSED_AXES = 3 if _pytorch_fuses((1, 1, 8), (1, 1, 8)) else 4


def leading_shape(q: Shape, k: Shape, v: Shape, mask: Shape | None, grouped: bool) -> Shape | None:
    """Returns the result's axes before [queries, width], or None if the shapes do not fit together.

    `grouped` is PyTorch's `enable_gqa`.
    """
    if min(len(q), len(k), len(v)) < (3 if grouped else 2) or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    q_axes, k_axes, v_axes = tuple(q)[:-2], tuple(k)[:-2], tuple(v)[:-2]
    if grouped:
        if k[-3] == 0 or v[-3] == 0 or q[-3] % k[-3] != 0 or q[-3] % v[-3] != 0:
            return None
        k_axes, v_axes = (*k_axes[:-1], q[-3]), (*v_axes[:-1], q[-3])
    scores = _broadcast(q_axes, k_axes)
    result = _broadcast(scores, v_axes)
    if not (_expands(k_axes, scores) and _expands(v_axes, result)):
        return None
    return result if mask is None or _expands(mask, (*scores, q[-2], k[-2])) else None


def _broadcast(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """Broadcasts two shapes without checking them: where sizes conflict, it takes the one in `a`.

    `torch.broadcast_shapes` would take longer than a small attention call.
    """
    if a == b:
        return a
    a, b = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    return tuple([other if size == 1 else size for size, other in zip(a, b, strict=True)])


def _expands(shape: Shape, target: Shape) -> bool:
    """Whether a tensor of `shape` can be expanded to `target`."""
    return shape == target or (
        len(shape) <= len(target)
        and all(shape[axis] in (1, target[axis]) for axis in range(-len(shape), 0))
    )


def allocate_result(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, leading: Shape) -> Tensor:
    """Allocates the result with the strides that PyTorch would give it, since models `view` it.

    PyTorch's fused kernel gives a result with q's order of axes in memory. Its unfused path gives a
    contiguous result.
    """
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape  # Each look-up makes a new object.
    shape = (*leading, q_shape[-2], v_shape[-1])
    axes = len(q_shape)
    is_fused = (
        not q.is_contiguous()
        and _FEWEST_FUSED_AXES <= axes == len(k_shape) <= 4
        and q_shape == shape
        and (axes == 3 or q_shape[0] == k_shape[0])
        and (_FUSES_GROUPED_HEADS or q_shape[-3] == k_shape[-3])
        and k_shape == v_shape
        and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        and (mask is None or mask.ndim != 3 or axes == 3)
    )
    return torch.empty_like(q) if is_fused else q.new_empty(size=shape)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    leading: Shape,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """Runs attention on operands that `leading_shape` has accepted, as one or more 4-D calls."""
    out = allocate_result(q, k, v, mask, leading)
    *batch, heads = (1,) * (2 - len(leading)) + tuple(leading)
    kv_heads = math.lcm(*tuple(k.shape)[-3:-2], *tuple(v.shape)[-3:-2])
    q, result = _expand(q, *batch, heads), _expand(out, *batch, heads)
    k, v = [_expand(_with_heads(x, kv_heads), *batch, kv_heads) for x in (k, v)]
    if len(batch) == 1:
        _attend_4d(q, k, v, mask, causal, scale, result)
        return out

    # Flattening the batch axes into one would copy the operands that broadcast. Instead, each call
    # uses the longest batch axis as its batch, and a loop runs over the other axes.
    longest = batch.index(max(batch))
    indices: list[Any] = [range(size) for size in batch]
    indices[longest] = [slice(None)]
    masks = None if mask is None else _expand(torch.atleast_2d(mask), *batch, heads)
    for at in itertools.product(*indices):
        mask = None if masks is None else masks[at]
        _attend_4d(q[at], k[at], v[at], mask, causal, scale, result[at])
    return out


def _expand(x: Tensor, *leading: int) -> Tensor:
    return x if tuple(x.shape)[:-2] == leading else x.expand(*leading, -1, -1)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """Returns k or v with `heads` heads, or with one head, which broadcasts.

    This copies only if k and v have different numbers of heads, and neither has just one.
    """
    if x.ndim == 2 or x.shape[-3] in (1, heads):
        return x
    return x.repeat_interleave(heads // x.shape[-3], -3)


def _attend_4d(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    out: Tensor,
) -> None:
    """Calls `attention` on [batch, heads, tokens, width], with PyTorch's conventions for masks."""
    visible, bias = _CAUSAL if causal else None, mask
    if mask is not None and mask.dtype is torch.bool:
        visible, bias = Mask(keep=mask), None
    attention(q, k, v, scale=scale, mask=visible, bias=bias, out=out)
