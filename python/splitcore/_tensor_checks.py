"""Refuses the PyTorch tensors on which a native call would go wrong unnoticed.

The kernels read and write memory directly, so PyTorch sees nothing of a call. Autograd would lose
the gradients. A tracer would record only the allocation of the output. A fake or meta tensor has no
memory to read.

A small call cannot afford these checks, so `_native.TorchTensors` recognises the usual tensors that
would pass them. A check that is added here must be added there too.

Nothing here imports PyTorch: no tensor can exist unless the user has imported it.
"""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NoReturn

Tensor = Any

# An upper bound on a tensor's storage offset. `checked` recognises a tensor without memory because
# its `data_ptr()` equals that offset. Most real addresses are above the bound, and skip that test.
_MAX_OFFSET_BYTES = 1 << 40

_OPERATORS = "torch.ops.splitcore, which `import splitcore.torch` defines"


class GradientsNeeded(ValueError):
    """The refusal of a tensor that requires gradients. A function that has a backward pass catches
    it, and makes the call again through autograd.
    """


@cache
def tensor_checker() -> Callable[[Tensor, str], Tensor]:
    """Returns the function that checks each tensor of a call.

    Every attribute lookup slows a small call. So PyTorch's functions are looked up once, here, and
    a cheap test guards each full check.

    Do not give the checker a subclass with its own `__torch_dispatch__` (see `is_wrapper`).
    """
    torch = sys.modules["torch"]
    forward_ad, dispatch = torch.autograd.forward_ad, torch.utils._python_dispatch
    count_modes, is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing

    def checked(tensor: Tensor, name: str) -> Tensor:
        """Returns the tensor, or an equal one, whose memory holds its values. Raises otherwise."""
        # Look for a dispatch mode in two ways, because neither is enough alone. The stack of modes
        # omits pre-dispatch modes, and another thread may clear `_is_in_torch_dispatch_mode`.
        if dispatch._is_in_torch_dispatch_mode or count_modes() or is_jit_tracing():
            refuse_tracing(name)
        if tensor.requires_grad or forward_ad._current_level >= 0:
            refuse_gradients(tensor, name)
            tensor = tensor.detach()
        try:
            address = tensor.data_ptr()
        except RuntimeError:  # Sparse tensors and those of vmap and grad have no storage at all.
            _raise_without_memory(name)
        if address < _MAX_OFFSET_BYTES and address == tensor.storage_offset() * tensor.itemsize:
            _refuse_unless_empty(tensor, name)
        # DLPack would drop the sign of a lazily negated view.
        return tensor.resolve_neg() if tensor.is_neg() else tensor

    return checked


def is_wrapper(tensor_type: Any) -> bool:
    """Returns whether a tensor subclass implements PyTorch's operators itself.

    FakeTensor and DTensor do. Such a tensor's memory, if it has any, need not hold its values.
    """
    return tensor_type.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def any_requires_gradients(*inputs: object) -> bool:
    """Whether any input is a tensor that requires gradients, even while they are disabled."""
    for x in inputs:  # noqa: SIM110 (a generator would slow a decode step)
        if x is not None and getattr(x, "requires_grad", False):
            return True
    return False


def refuse_gradients(tensor: Tensor, name: str) -> None:
    """Raises if autograd is tracking the tensor, in forward or reverse mode."""
    torch = sys.modules["torch"]
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} has a forward-mode tangent, which splitcore does not propagate; expected a "
            "detached tensor"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise GradientsNeeded(
            f"{name} requires gradients, which this call does not compute; expected a detached "
            "tensor, or a call under torch.no_grad()"
        )


def refuse_tracing(name: str) -> None:
    """Raises if this thread is recording PyTorch's operators, or running them on fake tensors.

    Dispatch modes that only observe, such as FlopCounterMode, are let through.
    """
    torch = sys.modules["torch"]
    active_mode, keys = torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey
    if torch._C._is_tracing():
        raise_traced(name, "torch.jit.trace")
    if active_mode(keys.PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(keys.PROXY):
        raise_traced(name, "make_fx or torch.export")
    if active_mode(keys.FAKE) or active_mode(keys.FUNCTIONAL):
        raise_traced(name, "a fake or functional tensor mode")


def raise_traced(name: str, tracer: str) -> NoReturn:
    raise TypeError(
        f"{name} is being traced by {tracer}, which cannot record this call; expected an eager "
        f"call. Traced code can use {_OPERATORS}"
    )


def refuse_tracer(value: object, name: str) -> None:
    """Raises for a tracer, such as JAX passes in an array's place while it records a function.

    A tracer is known by the name of its base class, so that its library need not be imported.
    """
    for base in type(value).__mro__:
        if base.__name__ == "Tracer":
            raise TypeError(
                f"{name} is being traced by {base.__module__.partition('.')[0]}, as under jit, "
                "vmap or grad, which cannot record this call; expected a concrete array. Traced "
                "JAX code can use jax.pure_callback"
            )


def _refuse_unless_empty(tensor: Tensor, name: str) -> None:
    """Raises for a tensor whose storage has a null address, unless the tensor has no elements."""
    if not tensor.numel():
        return
    if tensor.untyped_storage().nbytes():
        _raise_without_memory(name)
    fault = "is a view of freed storage" if tensor.storage_offset() else "has a null pointer"
    raise ValueError(f"{name} {fault}; expected a tensor with memory")


def _raise_without_memory(name: str) -> NoReturn:
    raise TypeError(
        f"{name} does not export its memory; expected a dense tensor with memory. For fake, meta "
        f"or torch.func tensors, use {_OPERATORS}"
    ) from None
