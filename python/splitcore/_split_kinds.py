"""Runs a split on each library's arrays. Unlike attention, a split accepts any dtype."""

import math
import sys
from functools import cache
from typing import Any, NoReturn

import numpy as np

from splitcore import _native
from splitcore._arrays import (
    Array,
    ArrayKind,
    MaskedKind,
    NumPyKind,
    TorchKind,
    borrow_output,
    kind_of,
)
from splitcore._tensor_checks import tensor_checker

Shape = tuple[int, ...]
Pieces = tuple[Array, ...]
# Where to cut, as (plan, sizes, pieces, axis). With a plan, the last three are ignored.
Cuts = tuple[_native.SplitPlan | None, tuple[object, ...], object, object]

# If the pieces average fewer bytes than this, they are allocated without asking for huge pages.
_SMALL_BYTES = 1 << 20


def check_plain_bytes(dtype: np.dtype[Any], name: str) -> None:
    if dtype.hasobject:
        raise TypeError(f"{name} has dtype {dtype}, which holds references; expected plain data")


def _refuse_nested() -> NoReturn:
    raise TypeError("x is a nested tensor; expected a dense one")


class Splitter:
    """Splits the arrays of one library. This base class serves any exporter of DLPack.

    New pieces are converted to x's library if that has an array API namespace, and are NumPy arrays
    otherwise.
    """

    def __init__(self, kind: ArrayKind) -> None:
        self._kind = kind

    def shape(self, x: Array) -> Shape:
        return _native.describe_dlpack(self._kind.borrow(x, "x"))[0]

    def dtype(self, x: Array) -> Any:
        """Returns x's dtype, as its library's own object or as a name."""
        return _native.describe_dlpack(self._kind.borrow(x, "x"))[2]

    def split(self, x: Array, cuts: Cuts, out: Pieces | None) -> Pieces:
        self._kind.borrow(x, "x")
        for index, piece in enumerate(out or ()):
            borrow_output(piece, f"out[{index}]")
        _, element_bytes, dtype = _native.describe_dlpack(x)
        memory: list[tuple[Array, Shape]] = []

        def allocate(x: Array, shapes: list[Shape]) -> Pieces:
            memory.extend((np.empty(math.prod(s) * element_bytes, np.uint8), s) for s in shapes)
            return tuple(_native.export_like(data, shape, x) for data, shape in memory)

        pieces = _native.split(x, *cuts, out, allocate, None, self._kind.stream(x))
        if out is not None:
            return pieces
        if hasattr(x, "__array_namespace__"):
            return tuple(map(x.__array_namespace__().from_dlpack, pieces))
        return tuple(data.view(dtype).reshape(shape) for data, shape in memory)


class NumPySplitter(Splitter):
    def shape(self, x: Array) -> Shape:
        return tuple(x.shape)

    def dtype(self, x: Array) -> Any:
        return x.dtype

    def split(self, x: Array, cuts: Cuts, out: Pieces | None) -> Pieces:
        check_plain_bytes(x.dtype, "x")
        return _native.split(x, *cuts, out, self._allocate, None, 0)

    @staticmethod
    def _allocate(x: Array, shapes: list[Shape]) -> Pieces:
        dtype = x.dtype
        return tuple([np.empty(shape, dtype) for shape in shapes])


class MaskedSplitter(NumPySplitter):
    def split(self, x: Array, cuts: Cuts, out: Pieces | None) -> Pieces:
        if np.ma.is_masked(x):
            raise TypeError("x is a masked array; expected its data and its mask, one at a time")
        return super().split(x, cuts, out)


class TorchSplitter(Splitter):
    def __init__(self, kind: TorchKind, torch: Any) -> None:
        super().__init__(kind)
        self._checked = tensor_checker()
        self._torch = torch
        self._shortcuts = kind.shortcuts
        self._increment_versions = kind.increment_versions
        self._stand_in = cache(self._find_stand_in)

    def shape(self, x: Array) -> Shape:
        if x.is_nested:
            _refuse_nested()
        return tuple(x.shape)

    def dtype(self, x: Array) -> Any:
        return x.dtype

    def split(self, x: Array, cuts: Cuts, out: Pieces | None) -> Pieces:
        plan, sizes, count, axis = cuts  # A call with `*cuts` would take longer.
        pieces = _native.split_if_plain(self._shortcuts, x, plan, sizes, count, axis, out)
        if pieces is not None:
            return pieces
        if x.is_nested:
            _refuse_nested()
        dtype = x.dtype
        x = self._checked(x.resolve_conj() if dtype.is_complex else x, "x")
        if (stand_in := self._stand_in(dtype)) is not None:
            return self._split_as(stand_in, x, cuts, out)
        stream = self._kind.stream(x) if x.is_cuda else 0
        pieces = _native.split(x, *cuts, out, self._allocate, self._shortcuts, stream)
        if out is not None:
            # Mark the outputs as modified, so that autograd notices if it had saved their contents.
            self._increment_versions(out)
        return pieces

    def _allocate(self, x: Array, shapes: list[Shape]) -> Pieces:
        if x.nbytes < _SMALL_BYTES * len(shapes):
            return tuple([x.new_empty(*shape) for shape in shapes])
        return tuple([self._kind.allocate(x, shape, None)[0] for shape in shapes])

    def _split_as(self, stand_in: Any, x: Array, cuts: Cuts, out: Pieces | None) -> Pieces:
        """Splits a dtype that DLPack cannot carry, by viewing x and the pieces as `stand_in`."""
        for index, piece in enumerate(out or ()):
            if (given := getattr(piece, "dtype", None)) is not x.dtype:
                raise TypeError(f"out[{index}] has dtype {given}; expected {x.dtype}")
            borrow_output(piece, f"out[{index}]")
        pieces = list(out or ())

        def allocate(_: Array, shapes: list[Shape]) -> Pieces:
            pieces.extend(self._allocate(x, shapes))
            return tuple(piece.view(stand_in) for piece in pieces)

        views = None if out is None else tuple(piece.view(stand_in) for piece in out)
        _native.split(x.view(stand_in), *cuts, views, allocate, None, self._kind.stream(x))
        return tuple(pieces)

    def _find_stand_in(self, dtype: Any) -> Any:
        """Returns None if DLPack carries the dtype, or else the integer dtype of the same size."""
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
