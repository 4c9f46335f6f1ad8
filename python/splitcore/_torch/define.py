"""Adds operators to `torch.ops.splitcore`, so that PyTorch's compilers can trace our calls."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from splitcore._tensor_checks import GradientsNeeded, refuse_gradients

_LIBRARY = torch.library.Library("splitcore", "FRAGMENT")
# The dispatch keys of a call on plain tensors, with no mode or transform active.
_PLAIN_CALLS = {
    DispatchKeySet(device).add(autograd).raw_repr()
    for device, autograd in [
        (DispatchKey.CPU, DispatchKey.AutogradCPU),
        (DispatchKey.CUDA, DispatchKey.AutogradCUDA),
    ]
}


@dataclass(frozen=True)
class Autograd:
    """How an operator takes part in autograd while a tracer or a dispatch mode follows it.

    Attributes:
        inputs: the names of the arguments that have gradients.
        record: called as `record(run, *arguments)` if one of those needs a gradient. It returns
            `run(*arguments)`, with a backward pass that is itself made of operators.
        prepare: returns the arguments to use in place of the given ones, with or without gradients.
    """

    inputs: Collection[str]
    record: Callable[..., Any]
    prepare: Callable[[Sequence[Any]], Sequence[Any]] = tuple


def define(
    schema: str,
    kernel: Callable[..., Any],
    allocate: Callable[..., Any],
    autograd: Autograd | None = None,
) -> Any:
    """Adds an operator to `torch.ops.splitcore`, and returns it.

    `kernel` does the work. In a plain call it runs above autograd, and must record or refuse
    gradients itself. `allocate` takes the same arguments, and makes empty results with the shapes
    and strides that `kernel` would give, for tracing. This uses `Library` directly, because a call
    then takes half as long as one through `torch.library.custom_op`.
    """

    def at_autograd(keys: DispatchKeySet, *arguments: Any) -> Any:
        """Records the backward pass, or refuses tensors that would silently get no gradient.

        This must be done at the Autograd dispatch key. By the time that the kernel runs,
        `torch.func`, a tensor subclass or a compiler may have replaced the tensors with ones that
        need no gradients.
        """
        if keys.raw_repr() in _PLAIN_CALLS:
            return kernel(*arguments)

        def run(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        inputs = () if autograd is None else autograd.inputs
        is_needed = _needs_gradients(_named_tensors(operator, arguments), inputs)
        if autograd is None:
            return run(*arguments)
        prepared = autograd.prepare(arguments)
        return autograd.record(run, *prepared) if is_needed else run(*prepared)

    def without_data(*arguments: Any) -> Any:
        """Returns the empty results of a call on fake or meta tensors.

        PyTorch sends a call here if any one tensor is on the meta device. Such a call is refused if
        its first tensor is real, because the results would be real memory that nothing has written.
        """
        (first_name, first), *others = _named_tensors(operator, arguments)
        for name, tensor in others:
            if tensor.is_meta and not first.is_meta:
                raise TypeError(f"{name} is on the meta device; expected {first_name}'s device")
        return allocate(*arguments)

    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.splitcore, name).default
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    _LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, without_data, lib=_LIBRARY)
    return operator


def _named_tensors(operator: Any, arguments: Sequence[Any]) -> list[tuple[str, Tensor]]:
    """Returns each tensor in `arguments`, including those in lists, with its parameter's name."""
    return [
        (parameter.name, value)
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=False)
        for value in (argument if isinstance(argument, list | tuple) else [argument])
        if isinstance(value, Tensor)
    ]


def _needs_gradients(tensors: list[tuple[str, Tensor]], inputs: Collection[str]) -> bool:
    """Whether a tensor named in `inputs` needs a gradient. Raises if any other tensor does."""
    is_needed = False
    for name, tensor in tensors:
        try:
            refuse_gradients(tensor, name)
        except GradientsNeeded:
            if name not in inputs:
                raise
            if torch._C._are_functorch_transforms_active():
                raise ValueError(
                    f"{name} requires gradients inside torch.func, which splitcore's operators do "
                    "not support; expected backward() or torch.autograd.grad"
                ) from None
            is_needed = True
    return is_needed
