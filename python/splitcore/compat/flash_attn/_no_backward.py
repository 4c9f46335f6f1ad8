"""Lets a call that has no backward pass run on tensors that require gradients.

A model may run such a call for inference without `torch.no_grad()`, as flash-attn allows. The error
comes only if a backward pass reaches the call.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from splitcore._torch.define import define


def detach_inputs(call: str, **inputs: Any) -> tuple[Tensor | None, list[Any]]:
    """Returns a guard, and the values of `inputs` with no need for gradients.

    The guard is a zero whose backward pass raises an error that names `call` and an input. It is
    None if no input requires gradients. Pass it to `guarded` with each result of the call.
    """
    guard, detached = None, []
    for name, x in inputs.items():
        if isinstance(x, Tensor) and x.requires_grad:
            message = (
                f"{name} requires gradients, but {call} has no backward pass; expected a detached "
                f"{name}, or a loss that does not depend on this call"
            )
            zero = _Guard.apply(x, message)
            guard = zero if guard is None else guard + zero
            detached.append(x.detach())
        else:
            detached.append(x)
    return guard, detached


def guarded(result: Any, guard: Tensor | None) -> Any:
    """Returns the values of `result`, as a tensor that depends on `guard`."""
    return result if guard is None else result - guard


def _raise(d_guard: Tensor, message: str) -> NoReturn:
    raise RuntimeError(message)


# `torch.compile` traces the backward pass along with the forward pass. As an operator, this raises
# only when the backward pass runs.
_refuse = define(
    "_refuse_backward(Tensor d_guard, str message) -> Tensor",
    _raise,
    lambda d_guard, message: torch.empty_like(d_guard),
)


class _Guard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, message: str) -> Tensor:
        ctx.shape, ctx.message = x.shape, message
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, d_guard: Tensor) -> tuple[Tensor, None]:
        return _refuse(d_guard, ctx.message).expand(ctx.shape), None
