"""Python's many kinds of number, as the plain ones that the C++ side takes."""

import operator
from typing import Any

import numpy as np

_INT64 = range(-(2**63), 2**63)


def integer(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; expected an integer")
    number = operator.index(value)
    if number not in _INT64:
        raise ValueError(f"{name} is {number}; expected an integer that fits in 64 bits")
    return number


def integers(values: Any, name: str) -> list[int]:
    """From a list, or from an array shaped [n] or [n, 1]."""
    if hasattr(values, "__dlpack__") and not hasattr(values, "__array__"):
        values = np.from_dlpack(values)
    # As objects, so that large or mixed entries are not converted to floats.
    array = np.asarray(values, None if hasattr(values, "__array__") else object)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} has shape {list(array.shape)}; expected one integer per sequence")
    numbers: list[int] = array.ravel().tolist()
    if array.dtype.kind == "i":
        return numbers
    entry = f"an entry of {name}"
    return [n if type(n) is int and n in _INT64 else integer(n, entry) for n in numbers]


def real(value: Any, name: str) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}; expected a number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large; expected a finite float32") from None
