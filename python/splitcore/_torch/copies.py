"""Copies the inputs that a program may overwrite before the backward pass.

PyTorch's unfused attention and transformers' eager attention save only tensors that they computed
from the mask, so a program may reuse the mask's memory. Our backward pass reads the mask itself.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from splitcore._torch.saved_call import compact_copy, without_repeats

# The memory, dtype and shape of the latest copies of masks. A model's layers take turns with a few
# masks at most, such as a full one, a sliding one and one for cross-attention.
_recent: deque[tuple[weakref.ref[UntypedStorage], torch.dtype, torch.Size]] = deque(maxlen=4)


def copy_operand(x: Tensor) -> Tensor:
    """Returns a copy of x that passes its gradient on to x."""
    return _with_gradient(compact_copy, x) if 0 in x.stride() else x.clone()


def copy_mask(mask: Tensor) -> Tensor:
    """Like `copy_operand`, but equal masks share one copy, so that layers do not each keep one."""
    if not mask.is_cpu or mask.layout is not torch.strided:
        return mask  # `attention` will refuse it.
    if type(mask) is not Tensor and type(mask) is not torch.nn.Parameter:
        return mask.clone()
    return _with_gradient(_shared_copy, mask)


def _shared_copy(mask: Tensor) -> Tensor:
    """Returns a recent copy that equals `mask` and is still in use, or else a new copy.

    This compares the elements, because a write through NumPy or `.data` leaves no other trace.
    """
    distinct = without_repeats(mask)
    for reference, dtype, shape in tuple(_recent):
        memory = reference() if dtype is mask.dtype and shape == distinct.shape else None
        # A saved-tensor hook that offloads the copy may have freed its memory.
        if memory is not None and memory.nbytes() == distinct.nbytes:
            copy = distinct.new_empty(0).set_(memory).view(shape)
            if torch.equal(copy, distinct):
                return copy.expand(mask.shape)
    copy = distinct.clone(memory_format=torch.contiguous_format)
    _recent.appendleft((weakref.ref(copy.untyped_storage()), copy.dtype, copy.shape))
    return copy.expand(mask.shape)


def _with_gradient(copy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return _Copy.apply(copy, x) if x.requires_grad else copy(x)


class _Copy(torch.autograd.Function):
    """Returns `copy(x)`, and gives x the copy's gradient unchanged.

    Autograd through `compact_copy` would put a repeated axis's whole gradient in its first element.
    """

    @staticmethod
    def forward(ctx: Any, copy: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return copy(x.detach()).detach()

    @staticmethod
    def backward(ctx: Any, d_copy: Tensor) -> tuple[None, Tensor]:
        return None, d_copy
