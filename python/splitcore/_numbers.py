"""Converts any library's numbers and small arrays to the plain ints and floats that C++ takes.

In each function, `name` is the argument's name, for error messages.
"""

import sys
from typing import Any

import numpy as np

from splitcore._tensor_checks import (
    is_wrapper,
    raise_traced,
    refuse_gradients,
    refuse_tracer,
    refuse_tracing,
    tensor_checker,
)

# Bounds are compared directly, and not with `in range(...)`. Under torch.compile, PyTorch 2.6 would
# list every element of the range to look for the number.
_INT64_END = 2**63


def check_readable(value: Any, name: str) -> None:
    """Refuses an array that is traced, requires gradients or has no memory.

    Call it before converting a value to Python numbers, which no tracer or autograd can follow.
    """
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        refuse_tracer(value, name)
        if torch is not None and isinstance(value, torch.fx.Proxy):
            raise_traced(name, "torch.fx")
    elif is_wrapper(type(value)):  # Its own `tolist` gives the values, or raises.
        refuse_tracing(name)
        refuse_gradients(value, name)
    else:
        tensor_checker()(value, name)


def _plain(value: Any, name: str) -> Any:
    """Converts any library's array or scalar to Python lists and numbers."""
    check_readable(value, name)
    if hasattr(value, "tolist"):
        return value.tolist()
    return np.from_dlpack(value).tolist() if hasattr(value, "__dlpack__") else value


def _as_int(value: Any, name: str) -> int:
    """Converts an integer of any library and any size. A boolean is refused."""
    number = _plain(value, name)
    if isinstance(number, bool) or not isinstance(number, int):
        raise TypeError(f"{name} is {number!r}; expected an integer")
    return int(number)


def integer(value: Any, name: str) -> int:
    number = value if type(value) is int else _as_int(value, name)
    if not -_INT64_END <= number < _INT64_END:
        raise ValueError(f"{name} is {number}; expected an integer that fits in 64 bits")
    return int(number)


def as_seed(value: Any) -> int:
    """Returns dropout's seed. It may use all 64 bits, as those of `torch.seed()` do."""
    number = value if type(value) is int else _as_int(value, "seed")
    if not 0 <= number < 2 * _INT64_END:
        raise ValueError(f"seed is {number}; expected an integer from 0 to 2^64 - 1")
    return number


def integers(values: Any, name: str) -> list[int]:
    """Returns a list of 64-bit integers, given a list or an array shaped [n] or [n, 1]."""
    if type(values) is not list and _is_integer_vector(values):
        check_readable(values, name)
        numbers: list[int] = (values if values.ndim == 1 else values[:, 0]).tolist()
        return numbers
    entries = values if type(values) is list else _plain(values, name)
    if not isinstance(entries, list | tuple | range):
        raise TypeError(f"{name} is {entries!r}; expected one integer for each sequence")
    entry = f"an entry of {name}"
    return [
        n if type(n) is int and -_INT64_END <= n < _INT64_END else integer(_only(n, name), entry)
        for n in entries
    ]


def integer_rows(values: Any, name: str, axes: str) -> Any:
    """Converts a list of rows to an int64 NumPy array. `axes` names its axes in an error."""
    rows = [integers(row, name) for row in values]
    if len({len(row) for row in rows}) > 1:
        raise ValueError(f"{name} has rows of different lengths; expected {axes}")
    return np.array(rows, np.int64)


def _is_integer_vector(values: Any) -> bool:
    """Whether this is an int32 or int64 array shaped [n] or [n, 1], whose entries need no check."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype):
        # NumPy's subclasses list other things: a masked array gives None, and a matrix gives rows.
        is_subclass = isinstance(values, np.ndarray) and type(values) is not np.ndarray
        is_integer = dtype.kind == "i" and not is_subclass
    else:
        torch = sys.modules.get("torch")
        is_integer = torch is not None and (dtype is torch.int32 or dtype is torch.int64)
    if not is_integer or not hasattr(values, "tolist"):
        return False
    return bool(values.ndim == 1 or (values.ndim == 2 and values.shape[1] == 1))


def _only(entry: Any, name: str) -> Any:
    """Converts one row of an [n, 1] array to its only element. A scalar passes through."""
    entry = _plain(entry, name)
    return entry[0] if isinstance(entry, list | tuple) and len(entry) == 1 else entry


def real(value: Any, name: str) -> float:
    number = value if type(value) is float else _plain(value, name)
    if not hasattr(number, "__float__"):
        raise TypeError(f"{name} is {number!r}; expected a number")
    try:
        return float(number)
    except OverflowError:
        raise ValueError(f"{name} is too large; expected a finite float32") from None


def reals(values: Any, name: str) -> Any:
    """Converts a number, or nested lists of numbers, to a float32 NumPy array."""
    if not isinstance(values, list | tuple):
        return np.array(real(values, name), np.float32)
    parts = [reals(_plain(part, name), name) for part in values]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(f"{name} has rows of different lengths; expected an array")
    return np.array(parts, np.float32)
