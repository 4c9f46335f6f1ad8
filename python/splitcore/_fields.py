"""Reads named values from a file or from keywords, and checks their names and types."""

from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import numpy as np

# Takes a value and its name, for error messages. Returns the value, checked and converted.
Reader = Callable[[Any, str], Any]


class Field(NamedTuple):
    read: Reader
    default: Any = ...  # An ellipsis marks a required field.


def check_names(given: Iterable[str], known: Collection[str]) -> None:
    """Raises TypeError for a name that is not known, and suggests the closest one that is."""
    for name in given:
        if name not in known:
            expected = get_close_matches(name, known, 1) or [f"one of {', '.join(known)}"]
            raise TypeError(f"unknown key {name!r}; expected {expected[0]}")


def read_fields(given: Mapping[str, Any], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Returns a checked value for every field. A missing value, or None, gets the default."""
    check_names(given, fields)
    values = {}
    for name, field in fields.items():
        if (value := given.get(name)) is None and field.default is ...:
            raise TypeError(f"{name} is missing; expected a value")
        values[name] = field.default if value is None else field.read(value, name)
    return values


def boolean(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {value!r}; expected true or false")
    return bool(value)


def one_of(*choices: str) -> Reader:
    def read(value: Any, name: str) -> Any:
        if value not in choices:
            raise ValueError(f"{name} is {value!r}; expected {' or '.join(choices)}")
        return value

    return read
