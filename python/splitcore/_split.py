"""The function `split`, and its plans."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from splitcore import _native
from splitcore._arrays import Array, dtype_name
from splitcore._graphs import outside_graphs
from splitcore._native import MAX_SPLIT_PIECES
from splitcore._numbers import check_readable, integer
from splitcore._split_kinds import Cuts, Pieces, check_plain_bytes, splitter_of
from splitcore._tensor_checks import GradientsNeeded


@outside_graphs
def split(
    x: Array,
    sizes: Sequence[int] | Array | None = None,
    axis: int = 0,
    out: Sequence[Array] | None = None,
    *,
    pieces: int | None = None,
) -> Pieces:
    """Cuts one axis of x into consecutive pieces, and copies each piece bit for bit.

    Args:
        x: an array of any dtype, with any strides.
        sizes: the length of each piece. One may be -1, which takes what the others leave.
        axis: the axis to cut. Negative values count from the end.
        out: one contiguous array for each piece, of x's library and dtype. The arrays must
            overlap neither x nor each other.
        pieces: in place of `sizes`, a number of equal pieces. It must divide the axis.

    Returns:
        A tuple of contiguous arrays of x's library, which are those of `out` if that is given.
        If x is a PyTorch tensor that requires gradients, they take part in autograd.
    """
    cuts = None, size_entries(sizes, pieces), pieces, axis
    try:
        return splitter_of(x.__class__).split(
            x, cuts, tuple(out) if type(out) is list else _outputs(out)
        )
    except GradientsNeeded:
        if not getattr(x, "requires_grad", False):
            raise
    return _split_with_gradients(x, cuts, axis, out)


class SplitPlan:
    """A split that is planned once, for one shape and dtype. `plan_split` makes one.

    A plan is immutable. A copy, or an unpickled plan, is planned again with the same pieces and
    worker count.
    """

    __slots__ = ("_axis", "_dtype", "_element_bytes", "_plan", "_shape", "_workers")

    def __init__(
        self,
        shape: tuple[Any, ...],
        dtype: str,
        element_bytes: int,
        sizes: tuple[object, ...],
        pieces: int | None,
        axis: int,
        workers: int,
        /,
    ) -> None:
        self._plan = _native.plan_split(shape, element_bytes, sizes, pieces, axis, workers)
        self._shape = tuple(map(int, shape))
        self._dtype = dtype
        self._element_bytes = element_bytes
        self._axis = integer(axis, "axis")
        self._workers = integer(workers, "workers")

    @outside_graphs
    def run(self, x: Array, out: Sequence[Array] | None = None) -> Pieces:
        """Splits x as `split` does. x must have the planned shape and dtype, with any strides."""
        splitter = splitter_of(x.__class__)
        # C++ would check the shape only after the pieces had been allocated, and knows no dtypes.
        if (shape := splitter.shape(x)) != self._shape:
            raise ValueError(f"x has shape {list(shape)}; the plan expected {list(self._shape)}")
        if (dtype := _name_of(splitter.dtype(x))) != self._dtype:
            raise TypeError(f"x has dtype {dtype}; the plan expected {self._dtype}")
        cuts = self._plan, (), None, None
        try:
            return splitter.split(x, cuts, _outputs(out))
        except GradientsNeeded:
            if not getattr(x, "requires_grad", False):
                raise
        return _split_with_gradients(x, cuts, self._axis, out)

    def __reduce__(self) -> tuple[Any, ...]:
        sizes = tuple(shape[self._axis] for shape in self._plan.piece_shapes())
        array = self._shape, self._dtype, self._element_bytes
        return SplitPlan, (*array, sizes, None, self._axis, self._workers)

    def __repr__(self) -> str:
        return f"<SplitPlan: {self._dtype} {self._plan.to_string()}>"


def plan_split(
    shape: Sequence[int],
    dtype: Any,
    sizes: Sequence[int] | Array | None = None,
    axis: int = 0,
    workers: int | None = None,
    *,
    pieces: int | None = None,
) -> SplitPlan:
    """Plans `split` for arrays of one shape and dtype.

    `sizes`, `axis` and `pieces` are as in `split`. `workers` is the most workers to use, and
    defaults to the thread count.
    """
    name = dtype_name(dtype, "dtype")
    if type(dtype).__module__ != "torch":
        dtype = np.dtype(dtype)
        check_plain_bytes(dtype, "the plan")
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"shape is {shape!r}; expected a sequence of integers")
    if workers is None:
        workers = _native.get_num_threads()
    entries = size_entries(sizes, pieces)
    return SplitPlan(tuple(shape), name, dtype.itemsize, entries, pieces, axis, workers)


def _split_with_gradients(x: Array, cuts: Cuts, axis: int, out: object) -> Pieces:
    """Splits a PyTorch tensor that requires gradients, and records the backward pass."""
    from splitcore._torch import autograd  # PyTorch is an optional dependency.

    splitter = splitter_of(x.__class__)
    return autograd.split(lambda x: splitter.split(x, cuts, None), x, integer(axis, "axis"), out)


@lru_cache(maxsize=64)
def _name_of(dtype: Any) -> str:
    return dtype if isinstance(dtype, str) else dtype_name(dtype, "x")


def size_entries(sizes: Any, pieces: object) -> tuple[object, ...]:
    """Checks that exactly one of `sizes` and `pieces` is given, and returns the sizes as a tuple.

    The tuple is empty if `pieces` is given. The C++ side checks its entries.
    """
    if type(sizes) is list and pieces is None and len(sizes) <= MAX_SPLIT_PIECES:
        return tuple(sizes)
    if (sizes is None) == (pieces is None):
        given = "missing" if sizes is None else "given"
        raise TypeError(f"sizes and pieces are both {given}; expected one of them")
    if sizes is None:
        return ()
    if not isinstance(sizes, (list, tuple, range)):
        sizes = _sizes_array(sizes)
    if len(sizes[: MAX_SPLIT_PIECES + 1] if type(sizes) is range else sizes) > MAX_SPLIT_PIECES:
        raise ValueError(
            f"sizes has more than {MAX_SPLIT_PIECES} entries; expected at most that many"
        )
    return tuple(sizes.tolist() if isinstance(sizes, np.ndarray) else sizes)


def _sizes_array(sizes: Any) -> Array:
    check_readable(sizes, "sizes")
    foreign = hasattr(sizes, "__dlpack__") and not hasattr(sizes, "__array__")
    array = np.from_dlpack(sizes) if foreign else np.asarray(sizes)
    if array.ndim == 0:
        raise TypeError(
            f"sizes is {sizes!r}; expected a list of sizes. For a number of equal pieces, "
            "use pieces="
        )
    if array.ndim > 1:
        raise ValueError(f"sizes has shape {list(array.shape)}; expected one axis")
    return array


def _outputs(out: Any) -> Pieces | None:
    if out is None:
        return None
    if not isinstance(out, (list, tuple)):
        raise TypeError(f"out is a {type(out).__name__}; expected a list with one array per piece")
    return tuple(out)
