"""Lends each library's arrays to the C++ side, and makes results of the same kind."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the names of its dtypes)
import numpy as np

from splitcore import _native
from splitcore._numbers import integers, reals, refuse_gradients

Array = Any

_HUGE_BYTES = 4 << 20
_DLPACK_GPUS = (2, 13)  # CUDA memory, and its managed kind.


class ArrayKind:
    """Any exporter of DLPack. Results go through its array API namespace, if it has one."""

    def lend(self, array: Array, name: str) -> object:
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                f"{name} is a {type(array).__name__}; expected a NumPy array, a PyTorch tensor "
                "or another array with DLPack"
            )
        # DLPack says neither which stream the caller is on, nor how long the memory stays.
        if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in _DLPACK_GPUS:
            raise TypeError(
                f"{name} is a {type(array).__name__} on a GPU; expected a PyTorch tensor there, "
                "as torch.from_dlpack makes without a copy"
            )
        return array

    def lend_output(self, array: Array, name: str) -> object:
        if not _native.is_writable(self.lend(array, name)):
            raise ValueError(f"{name} is read-only; expected a writable array")
        return array

    def allocate(
        self, like: Array, shape: Sequence[int], dtype: str | None
    ) -> tuple[Array, object]:
        """Memory for a result, and its loan. The dtype is by default that of `like`."""
        memory = np.empty(shape, dtype or _native.describe(like, "q")[1])
        return memory, NUMPY.lend(memory, "out")

    def publish(self, memory: Array, like: Array) -> Array:
        """The filled memory as the user should get it."""
        if not hasattr(like, "__array_namespace__"):
            return memory
        return like.__array_namespace__().from_dlpack(_native.export(NUMPY.lend(memory, "out")))

    def is_on_gpu(self, array: Array) -> bool:
        return False

    def stream(self, array: Array) -> int:
        """The caller's current stream on the array's GPU, or 0."""
        return 0

    def beside(self, like: Array, values: Array) -> Array:
        """A NumPy array that was made of Python's numbers, on the device of `like`."""
        return values


class NumPyKind(ArrayKind):
    def lend(self, array: Array, name: str) -> object:
        if not self._is_addressable(array):
            array = array.astype(array.dtype.newbyteorder("="))
        dtype = array.dtype
        if dtype.isbuiltin == 2:  # From ml_dtypes, which exports neither a buffer nor DLPack.
            return array.view(f"u{dtype.itemsize}"), dtype.type.__name__
        return array

    def lend_output(self, array: Array, name: str) -> object:
        if not array.flags.writeable:
            raise ValueError(f"{name} is read-only; expected a writable array")
        if not self._is_addressable(array):
            raise ValueError(f"{name} is misaligned or byte-swapped; expected a native array")
        return self.lend(array, name)

    def allocate(
        self, like: Array, shape: Sequence[int], dtype: str | None
    ) -> tuple[Array, object]:
        memory = np.empty(shape, dtype or like.dtype.type)
        return memory, self.lend(memory, "out")

    def publish(self, memory: Array, like: Array) -> Array:
        return memory

    @staticmethod
    def _is_addressable(array: Array) -> bool:
        return bool(array.dtype.isnative and array.flags.aligned)


class MaskedKind(NumPyKind):
    def lend(self, array: Array, name: str) -> object:
        if np.ma.is_masked(array):
            raise TypeError(f"{name} is a masked array; expected its mask as Mask(keep=...)")
        return super().lend(np.asarray(array), name)


class TorchKind(ArrayKind):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._forward_ad = torch.autograd.forward_ad

    def lend(self, array: Array, name: str) -> object:
        if array.requires_grad or self._forward_ad._current_level >= 0:
            refuse_gradients(array, name)
            array = array.detach()
        if array.storage_offset() and not array.untyped_storage().nbytes() and array.numel():
            raise ValueError(f"{name} is a view of freed storage; expected a tensor with memory")
        # DLPack would drop the sign of a lazily negated view.
        return array.resolve_neg() if array.is_neg() else array

    def lend_output(self, array: Array, name: str) -> object:
        if array.is_neg():
            raise ValueError(f"{name} is a lazily negated view; expected a plain tensor")
        loan = self.lend(array, name)
        # So that autograd notices if it had saved the old contents.
        self._torch.autograd.graph.increment_version(array)
        return loan

    def allocate(
        self, like: Array, shape: Sequence[int], dtype: str | None
    ) -> tuple[Array, object]:
        if dtype is None:
            memory = like.new_empty(size=shape)
        else:
            memory = like.new_empty(size=shape, dtype=getattr(self._torch, dtype))
        # `nbytes` raises when torch.compile has made the shape dynamic.
        if (size := memory.numel() * memory.itemsize) >= _HUGE_BYTES and memory.is_cpu:
            _native.prefer_huge_pages(memory.data_ptr(), size)
        return memory, memory

    def publish(self, memory: Array, like: Array) -> Array:
        return memory

    def is_on_gpu(self, array: Array) -> bool:
        return bool(array.is_cuda)

    def stream(self, array: Array) -> int:
        return self._torch.cuda.current_stream(array.device).cuda_stream if array.is_cuda else 0

    def beside(self, like: Array, values: Array) -> Array:
        if not like.is_cuda:
            return values
        # A graph would keep the address of the numbers, and not their values.
        if self._torch.cuda.is_current_stream_capturing():
            raise TypeError("a list was given while a graph is captured; expected a CUDA tensor")
        return self._torch.from_numpy(values).pin_memory().to(like.device, non_blocking=True)


NUMPY = NumPyKind()


@cache
def kind_of(array_type: type) -> ArrayKind:
    if issubclass(array_type, np.ndarray):
        masked = sys.modules.get("numpy.ma")
        return MaskedKind() if masked and issubclass(array_type, masked.MaskedArray) else NUMPY
    torch = sys.modules.get("torch")  # No tensor can exist unless the user has imported it.
    if torch is not None and issubclass(array_type, torch.Tensor):
        return TorchKind(torch)
    return ArrayKind()


def lend(array: Array, name: str) -> object:
    return kind_of(array.__class__).lend(array, name)


def lend_output(array: Array, name: str) -> object:
    return kind_of(array.__class__).lend_output(array, name)


def is_on_gpu(array: Any) -> bool:
    return kind_of(array.__class__).is_on_gpu(array)


def lend_page_table(table: Any, like: Array) -> object:
    """Nested lists will do as well."""
    if isinstance(table, list | tuple):
        rows = [integers(row, "page_table") for row in table]
        if len({len(row) for row in rows}) > 1:
            raise ValueError("page_table has rows of different lengths; expected [batch, pages]")
        table = kind_of(like.__class__).beside(like, np.array(rows, np.int64))
    return lend(table, "page_table")


def as_floats(values: Any, name: str, like: Array) -> Array:
    """An array as it is; a number or nested lists as float32, on the device of `like`."""
    if hasattr(values, "__dlpack__") and not isinstance(values, np.generic):
        return values
    return kind_of(like.__class__).beside(like, reals(values, name))


def dtype_name(dtype: Any, name: str) -> str:
    """The name of a NumPy or PyTorch dtype, or of a name."""
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        raise TypeError(f"{name} is {dtype!r}; expected a dtype such as 'float32'") from None
