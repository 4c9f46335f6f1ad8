"""Runs a split on each library's arrays. Unlike attention, it takes every dtype as it is."""

import math
import sys
from functools import cache
from typing import Any

import numpy as np

from splitcore import _native
from splitcore._arrays import (
    Array,
    ArrayKind,
    MaskedKind,
    NumPyKind,
    TorchKind,
    kind_of,
    lend_output,
)
from splitcore._tensor_checks import tensor_checker

Shape = tuple[int, ...]
Pieces = tuple[Array, ...]

_SMALL_BYTES = 1 << 20


def check_plain_bytes(dtype: np.dtype[Any], name: str) -> None:
    if dtype.hasobject:
        raise TypeError(f"{name} has dtype {dtype}, which holds references; expected plain data")


class Splitter:
    """For any exporter of DLPack. Results go through its array API namespace, if it has one."""

    def __init__(self, kind: ArrayKind) -> None:
        self._kind = kind

    def describe(self, x: Array) -> tuple[Shape, int]:
        """The shape and the element size, if x can be split."""
        return _native.describe_dlpack(self._kind.lend(x, "x"))[:2]

    def dtype(self, x: Array) -> Any:
        return _native.describe_dlpack(x)[2]

    def run(self, plan: _native.SplitPlan, x: Array, out: Pieces | None) -> Pieces:
        if out is not None:
            for index, piece in enumerate(out):
                lend_output(piece, f"out[{index}]")
            plan.run_dlpack(x, out, self._kind.stream(x))
            return out
        shape, element_bytes, dtype = _native.describe_dlpack(x)
        shapes = plan.piece_shapes(shape)
        memory = [np.empty(math.prod(each) * element_bytes, np.uint8) for each in shapes]
        pairs = list(zip(memory, shapes, strict=True))
        exports = tuple(_native.export_like(data, each, x) for data, each in pairs)
        plan.run_dlpack(x, exports, 0)
        if hasattr(x, "__array_namespace__"):
            return tuple(map(x.__array_namespace__().from_dlpack, exports))
        return tuple(data.view(dtype).reshape(each) for data, each in pairs)


class NumPySplitter(Splitter):
    def describe(self, x: Array) -> tuple[Shape, int]:
        check_plain_bytes(x.dtype, "x")
        return x.shape, x.itemsize

    def dtype(self, x: Array) -> Any:
        return x.dtype

    def run(self, plan: _native.SplitPlan, x: Array, out: Pieces | None) -> Pieces:
        if out is None:
            dtype = x.dtype
            out = tuple([np.empty(shape, dtype) for shape in plan.piece_shapes(x.shape)])
        plan.run_numpy(x, x.itemsize, out)
        return out


class MaskedSplitter(NumPySplitter):
    def describe(self, x: Array) -> tuple[Shape, int]:
        if np.ma.is_masked(x):
            raise TypeError("x is a masked array; expected its data and its mask, one at a time")
        return super().describe(x)


class TorchSplitter(Splitter):
    def __init__(self, kind: TorchKind, torch: Any) -> None:
        super().__init__(kind)
        self._checked = tensor_checker()
        self._torch = torch
        self._tensor_type = torch.Tensor
        self._is_grad_enabled = torch.is_grad_enabled
        self._increment_versions = kind.increment_versions
        self._stand_in = cache(self._find_stand_in)

    def describe(self, x: Array) -> tuple[Shape, int]:
        try:
            return x.shape, x.itemsize
        except RuntimeError:  # No other tensor lacks a shape.
            raise TypeError("x is a nested tensor; expected a dense one") from None

    def dtype(self, x: Array) -> Any:
        return x.dtype

    def run(self, plan: _native.SplitPlan, x: Array, out: Pieces | None) -> Pieces:
        dtype = x.dtype
        source = self._checked(x.resolve_conj() if dtype.is_complex else x, "x")
        stand_in = self._stand_in(dtype)
        pieces = self._allocate(plan, x) if out is None else out
        stream = self._kind.stream(x) if x.is_cuda else 0
        if stand_in is not None:
            plan.run_dlpack(source.view(stand_in), self._viewed_as(stand_in, pieces, dtype), stream)
        elif out is None:
            plan.run_dlpack(source, pieces, stream)
        else:
            plan.run_torch(source, out, self._tensor_type, self._is_grad_enabled(), stream)
            self._increment_versions(out)  # So that autograd notices if it had saved the contents.
        return pieces

    def _allocate(self, plan: _native.SplitPlan, x: Array) -> Pieces:
        shapes = plan.piece_shapes(x.shape)
        if x.nbytes < _SMALL_BYTES * len(shapes):
            return tuple([x.new_empty(*shape) for shape in shapes])
        return tuple([self._kind.allocate(x, shape, None)[0] for shape in shapes])

    def _viewed_as(self, stand_in: Any, out: Pieces, dtype: Any) -> Pieces:
        for index, piece in enumerate(out):
            if (given := getattr(piece, "dtype", None)) is not dtype:
                raise TypeError(f"out[{index}] has dtype {given}; expected {dtype}")
            lend_output(piece, f"out[{index}]")
        return tuple(piece.view(stand_in) for piece in out)

    def _find_stand_in(self, dtype: Any) -> Any:
        """None if DLPack carries the dtype, and else integers of its size."""
        if str(dtype).startswith("torch.q"):
            raise TypeError(f"x has dtype {dtype}, which has scales; expected x.int_repr()")
        try:
            _native.describe_dlpack(self._torch.empty(1, dtype=dtype, device="cpu"))
        except TypeError:
            return getattr(self._torch, f"int{8 * dtype.itemsize}")
        return None


@cache
def splitter_of(array_type: type) -> Splitter:
    kind = kind_of(array_type)
    if isinstance(kind, TorchKind):
        return TorchSplitter(kind, sys.modules["torch"])
    if isinstance(kind, MaskedKind):
        return MaskedSplitter(kind)
    return NumPySplitter(kind) if isinstance(kind, NumPyKind) else Splitter(kind)
