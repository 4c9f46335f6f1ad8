"""Runs attention on PyTorch's shapes, which have any number of leading axes that broadcast."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitcore._attention import attention
from splitcore._call import Compute
from splitcore._mask import Mask

Shape = Sequence[int]

_CAUSAL = Mask.causal("top_left")

# False while `sdpa_kernel` has turned PyTorch's fused kernel off.
is_fused_kernel_enabled = torch._C._get_flash_sdp_enabled


def _pytorch_fuses(q_shape: Shape, kv_shape: Shape) -> bool:
    """Whether PyTorch would choose its fused CPU kernel for operands of these shapes."""
    q, kv = (torch.empty(shape, device="cpu") for shape in (q_shape, kv_shape))
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        choice = torch._fused_sdp_choice(q, kv, kv, enable_gqa=q_shape != kv_shape)
    return bool(choice == SDPBackend.FLASH_ATTENTION.value)


# Whether this PyTorch fuses grouped heads and 3-D inputs, which older versions do not.
# It matters because the fused and unfused paths give different strides.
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
    shape = (*leading, q.shape[-2], v.shape[-1])
    follows_q = not q.is_contiguous() and pytorch_would_fuse(q, k, v, mask, shape)
    return torch.empty_like(q) if follows_q else q.new_empty(size=shape)


def pytorch_would_fuse(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, shape: Shape) -> bool:
    """Whether the shapes and strides suit PyTorch's fused kernel. `shape` is the result's."""
    q_shape, k_shape = q.shape, k.shape  # Each look-up makes a new object.
    axes = len(q_shape)
    return (
        _FEWEST_FUSED_AXES <= axes == len(k_shape) <= 4
        and q_shape == shape
        and (axes == 3 or q_shape[0] == k_shape[0])
        and (_FUSES_GROUPED_HEADS or q_shape[-3] == k_shape[-3])
        and k_shape == v.shape
        and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
        and (mask is None or mask.ndim != 3 or axes == 3)
    )


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    leading: Shape,
    causal: bool,
    scale: float | None,
    compute: Compute,
    batch_invariant: bool,
) -> Tensor:
    """Runs attention on operands that `leading_shape` has accepted, as one or more 4-D calls."""
    out = allocate_result(q, k, v, mask, leading)
    *batch, heads = (1,) * (2 - len(leading)) + tuple(leading)
    q, result = expand_leading(q, *batch, heads), expand_leading(out, *batch, heads)
    k, v = with_common_heads(k, v, batch)
    options: dict[str, Any] = {
        "scale": scale,
        "compute": compute,
        "batch_invariant": batch_invariant,
    }
    if len(batch) == 1:
        attention(q, k, v, out=result, **options, **mask_keywords(mask, causal))
        return out

    # Flattening the batch axes into one would copy the operands that broadcast. Instead, each call
    # uses the longest batch axis as its batch, and a loop runs over the other axes.
    longest = batch.index(max(batch))
    indices: list[Any] = [range(size) for size in batch]
    indices[longest] = [slice(None)]
    masks = None if mask is None else expand_leading(torch.atleast_2d(mask), *batch, heads)
    for at in itertools.product(*indices):
        masking = mask_keywords(None if masks is None else masks[at], causal)
        attention(q[at], k[at], v[at], out=result[at], **options, **masking)
    return out


def expand_leading(x: Tensor, *leading: int) -> Tensor:
    return x if tuple(x.shape)[:-2] == leading else x.expand(*leading, -1, -1)


def with_common_heads(k: Tensor, v: Tensor, batch: Shape) -> list[Tensor]:
    """Returns k and v as [*batch, heads, tokens, width], with the same number of heads.

    This copies only if k and v have different numbers of heads, and neither has just one.
    """
    k_heads = 1 if k.ndim == 2 else k.shape[-3]
    v_heads = 1 if v.ndim == 2 else v.shape[-3]
    heads = k_heads
    while heads % v_heads != 0:  # The least common multiple. Dynamo cannot trace `math.lcm`.
        heads += k_heads
    return [
        expand_leading(
            x if own in (1, heads) else x.repeat_interleave(heads // own, -3), *batch, heads
        )
        for x, own in ((k, k_heads), (v, v_heads))
    ]


def mask_keywords(mask: Tensor | None, causal: bool) -> dict[str, Any]:
    """Converts PyTorch's `attn_mask` and `is_causal` to keywords of `attention`."""
    if mask is None:
        return {"mask": _CAUSAL} if causal else {}
    return {"mask": Mask(keep=mask)} if mask.dtype is torch.bool else {"bias": mask}
