"""Converts NumPy arrays to tensors and back, because torch.distributed sends only tensors."""

import numpy as np
import torch

from splitcore._arrays import Array, borrow, checked_tensor, dtype_name


def as_tensor(array: Array, name: str) -> torch.Tensor:
    """Returns a detached tensor whose bytes are the array's values, with no lazy sign or conjugate.

    A NumPy array is copied unless it is contiguous, aligned, writable and in native byte order.
    """
    if not isinstance(array, torch.Tensor | np.ndarray):
        raise TypeError(
            f"{name} is a {type(array).__name__}; expected a PyTorch tensor or a NumPy array"
        )
    if isinstance(array, torch.Tensor) and array.layout != torch.strided:
        raise TypeError(f"{name} has layout {array.layout}; expected a dense tensor")
    if isinstance(array, torch.Tensor):
        tensor: torch.Tensor = checked_tensor(array, name)
        return tensor.resolve_conj()
    borrow(array, name)  # Raises if the array has masked elements.
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}; expected one that PyTorch has")
    # PyTorch has neither negative strides nor read-only tensors.
    plain = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W", "E"])
    flat = torch.from_numpy(plain.reshape(-1).view(np.uint8))
    return as_bytes(flat).view(dtype).view(array.shape)


def as_kind_of(like: Array, tensor: torch.Tensor) -> Array:
    """Returns the tensor as a contiguous array of the library of `like`."""
    tensor = tensor.contiguous()
    if isinstance(like, torch.Tensor):
        return tensor
    return as_bytes(tensor).numpy().view(dtype_name(tensor.dtype, "dtype")).reshape(tensor.shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Views a contiguous tensor as flat bytes, which every back end can send."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
