"""Keeps the stack of the functions and options that patches have installed, for every thread."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

# A module, and a name in it.
_Attribute = tuple[ModuleType, str]
Values = dict[_Attribute, object]

_lock = threading.Lock()
# The values that each active patch replaced, oldest first.
_replaced: list[Values] = []


def install(values: Values) -> None:
    """Puts each of `values` in its module."""
    with _lock:
        _replaced.append(_read(values))
        _write(values)


def uninstall() -> None:
    """Undoes the latest `install`, if there is one."""
    with _lock:
        if _replaced:
            _write(_replaced.pop())


def patched_values() -> Values | None:
    """Returns the values that are in the patched places now, or None if no patch is active."""
    with _lock:
        return _read(_replaced[-1]) if _replaced else None


@contextmanager
def using(values: Values | None) -> Iterator[None]:
    """Installs, for a block, what `patched_values` returned earlier. None suspends any patch."""
    with _lock:
        if values is None and _replaced:
            values = _replaced[0]
    if values is None:
        yield
        return
    # Install them even if they are there already, since another thread's patch may end meanwhile.
    install(values)
    try:
        yield
    finally:
        uninstall()


def _read(attributes: Iterable[_Attribute]) -> Values:
    return {(module, name): getattr(module, name) for module, name in attributes}


def _write(values: Values) -> None:
    for (module, name), value in values.items():
        setattr(module, name, value)
