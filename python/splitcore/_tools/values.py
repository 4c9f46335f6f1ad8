"""Parses numbers and dtype names as people write them in flags and in problem files."""

import argparse
import re
from decimal import Decimal, InvalidOperation
from typing import Any

# The most digits in a number that is parsed as an int, well above what 64 bits need. A longer
# number becomes a float, so that 1e999999999 is never expanded.
_MOST_DIGITS = 40

DTYPE_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8"), 1),
    **dict.fromkeys(("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"), 1),
    "float8_e8m0fnu": 1,
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 2),
    **dict.fromkeys(("float32", "int32", "uint32"), 4),
    **dict.fromkeys(("float64", "int64", "uint64", "complex64"), 8),
    "complex128": 16,
}
# The numbers in these names count bits, unlike NumPy's, whose "f16" has 16 bytes.
_SHORT_NAMES = {
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "half": "float16",
    "double": "float64",
}


def read_number(text: str) -> int | float:
    """Parses a decimal number. A whole value, such as 20.0 or 1e5, becomes an exact int."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        raise ValueError(f"{text!r} is not a number") from None
    if number.is_finite() and number.adjusted() < _MOST_DIGITS and number == int(number):
        return int(number)
    return float(number)


def whole_number(text: str) -> int:
    """Parses an integer flag for argparse. It refuses 20.000, which may mean 20 or 20000."""
    if re.fullmatch(r"[-+]?[1-9]\d{0,2}\.000", text):
        units = text.removesuffix(".000")
        raise argparse.ArgumentTypeError(f"{text} is ambiguous; expected {units} or {units}000")
    try:
        if isinstance(number := read_number(text), int):
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 20, 20.0 or 1e5")


def block_sides(text: str) -> int | list[int]:
    """Parses one integer, or two as in 64,128. It refuses 1,024, which may mean one or two."""
    if re.search(r",0\d\d", text):
        one, two = text.replace(",", ""), re.sub(r",0+(?=\d)", ",", text)
        raise argparse.ArgumentTypeError(f"{text} is ambiguous; expected {one} or {two}")
    sides = [whole_number(side) for side in text.split(",")]
    return sides[0] if len(sides) == 1 else sides


def read_dtype(value: Any, name: str) -> str:
    """Returns a dtype's full name. Names whose size differs between libraries are refused."""
    full_name = _SHORT_NAMES.get(value, value) if isinstance(value, str) else None
    if full_name not in DTYPE_BYTES:
        names = ", ".join([*DTYPE_BYTES, *_SHORT_NAMES])
        raise ValueError(f"{name} is {value!r}; expected one of {names}")
    return full_name
