"""torch.distributed moves tensors only, so NumPy arrays travel as tensors."""

import numpy as np
import torch

from splitcore._arrays import Array, borrow, checked_tensor, dtype_name


def as_tensor(array: Array, name: str) -> torch.Tensor:
    """Without autograd's record or a lazy sign, so that its bytes are its values."""
    if not isinstance(array, torch.Tensor | np.ndarray):
        raise TypeError(
            f"{name} is a {type(array).__name__}; expected a PyTorch tensor or a NumPy array"
        )
    if isinstance(array, torch.Tensor) and array.layout != torch.strided:
        raise TypeError(f"{name} has layout {array.layout}; expected a dense tensor")
    if isinstance(array, torch.Tensor):
        tensor: torch.Tensor = checked_tensor(array, name)
        return tensor.resolve_conj()
    borrow(array, name)  # It refuses masked elements.
    dtype = getattr(torch, array.dtype.name, None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name} has dtype {array.dtype}; expected one that PyTorch has")
    # PyTorch has neither negative strides nor read-only tensors.
    plain = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W", "E"])
    flat = torch.from_numpy(plain.reshape(-1).view(np.uint8))
    return as_bytes(flat).view(dtype).view(array.shape)


def as_kind_of(like: Array, tensor: torch.Tensor) -> Array:
    tensor = tensor.contiguous()
    if isinstance(like, torch.Tensor):
        return tensor
    return as_bytes(tensor).numpy().view(dtype_name(tensor.dtype, "dtype")).reshape(tensor.shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view of a contiguous tensor. Every back end moves bytes, but not every dtype."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
