"""Helps a backward pass with what the C++ kernels cannot do: second derivatives and vmap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor, is_legacy_batchedtensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import Function, forward_ad

from splitcore._tensor_checks import is_wrapper

MaybeTensors = Sequence[Tensor | None]


def are_ordinary(*gradients: Tensor | None) -> bool:
    """Whether every arriving gradient is plain memory, which is all that the C++ kernels can read.

    A gradient is not if it is a wrapper subclass or a `ZeroTensor`, has a forward-mode tangent, or
    is batched by vmap. `is_grads_batched=True` and a vectorised `jacobian` run the backward
    pass under vmap.
    """
    for x in gradients:
        if x is None:
            continue
        if is_legacy_batchedtensor(x) or is_functorch_wrapped_tensor(x):
            return False
        if x._is_zerotensor() or (type(x) is not Tensor and _is_wrapper(x)):
            return False
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            return False
    return True


def _is_wrapper(x: Tensor) -> bool:
    """Whether x's class defines its own operators. A compiler's stand-ins do not count."""
    is_stand_in = isinstance(x, FakeTensor | FunctionalTensor)
    return not is_stand_in and is_wrapper(type(x))


def recomputed_gradients(
    function: Callable[..., Sequence[Tensor]],
    inputs: MaybeTensors,
    needed: Sequence[bool],
    d_results: MaybeTensors,
) -> MaybeTensors:
    """Runs `function(*inputs)` in plain PyTorch, and returns autograd's gradients of the inputs.

    Only those that `needed` marks are computed. They can be differentiated again if gradients are
    enabled, as they are in a backward pass with `create_graph=True`.
    """
    makes_graph = torch.is_grad_enabled()
    with torch.autocast("cpu", enabled=False):
        with torch.enable_grad():
            # Each input gets a view of its own. Otherwise a tensor that is given twice, or from
            # which another input was computed, would also receive the other's gradient.
            views = [None if x is None else x.view_as(x) for x in inputs]
            results = function(*views)
        pairs = [
            (result, d_result)
            for result, d_result in zip(results, d_results, strict=True)
            if d_result is not None and result.requires_grad
        ]
        if not pairs:
            return [None] * len(inputs)
        wanted = [
            x for x, is_needed in zip(views, needed, strict=True) if is_needed and x is not None
        ]
        outputs, d_outputs = zip(*pairs, strict=True)
        found = iter(
            torch.autograd.grad(
                outputs, wanted, d_outputs, create_graph=makes_graph, allow_unused=True
            )
        )
    return [next(found) if is_needed else None for is_needed in needed]


def without_second_derivatives(gradients: MaybeTensors, sources: MaybeTensors) -> MaybeTensors:
    """Returns `gradients` in a form that raises an error if it is differentiated.

    `sources` are all the tensors that the gradients depend on. PyTorch's `once_differentiable`
    looks only at the arriving gradients, so it lets a second derivative be silently incomplete.
    """
    return tuple(_NoDerivative.apply(gradients, *sources))


class _NoDerivative(Function):
    @staticmethod
    def forward(ctx: Any, gradients: MaybeTensors, *sources: Tensor | None) -> Any:
        return tuple([None if x is None else x.detach() for x in gradients])

    @staticmethod
    def backward(ctx: Any, *d_gradients: Any) -> Any:
        raise RuntimeError(
            "splitcore's attention has no second derivative; expected a gradient that is not "
            "differentiated again. splitcore.torch.scaled_dot_product_attention has one"
        )
