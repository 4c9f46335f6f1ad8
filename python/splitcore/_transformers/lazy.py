"""Lazy tensors, which carry masks, quantised tokens and pages through code that expects tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class LazyTensor(torch.Tensor):
    """A tensor whose elements are not built until something other than our attention needs them.

    Our attention reads `compact`, a cheaper description of the same data. Any PyTorch operator
    instead calls `make_dense`, once, and works on the result, which is kept in `dense`. The model
    may then edit that tensor, so `compact` is not trusted afterwards.
    """

    compact: Any
    dense: torch.Tensor | None
    make_dense: Callable[[], torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, dense_form, (args, kwargs or {}))
        return func(*args, **kwargs)

    # The methods below reach a tensor's memory without an operator, so they would bypass
    # `__torch_dispatch__`.

    def tolist(self) -> Any:
        return dense_form(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return dense_form(self).numpy(force=force)

    def data_ptr(self) -> int:
        return dense_form(self).data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return dense_form(self).untyped_storage()

    def share_memory_(self) -> "LazyTensor":
        dense_form(self).share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(dense_form(self).is_shared())

    @property
    def data(self) -> torch.Tensor:
        return dense_form(self).data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        dense_form(self).data = tensor

    def __dlpack__(self, **options: Any) -> Any:
        return dense_form(self).__dlpack__(**options)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return dense_form(self).clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dense_form(self).__reduce_ex__(protocol)


def defer(
    make_dense: Callable[[], torch.Tensor],
    compact: Any,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device | None = None,
    lazy_class: type[LazyTensor] = LazyTensor,
) -> torch.Tensor:
    """Returns a `LazyTensor`. `make_dense` must give a tensor of this shape, dtype and device."""
    lazy: LazyTensor = torch.Tensor._make_wrapper_subclass(
        lazy_class, shape, dtype=dtype, device=device
    )
    lazy.compact, lazy.dense, lazy.make_dense = compact, None, make_dense
    return lazy


def compact_form(tensor: torch.Tensor | None) -> Any:
    """Returns a lazy tensor's compact form, or None if it is plain or has been made dense."""
    return tensor.compact if isinstance(tensor, LazyTensor) and tensor.dense is None else None


def dense_form(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` as a plain tensor, and builds its elements if it is still lazy."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor.dense is None:
        # The lazy tensor reports contiguous strides, so the dense one must have them.
        tensor.dense = tensor.make_dense().contiguous()
    return tensor.dense
