"""Keeps the stack of functions that patches have put in PyTorch's modules, for every thread."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

# A module, and the name of a function in it.
_Attribute = tuple[ModuleType, str]
Functions = dict[_Attribute, Callable[..., Any]]

_lock = threading.Lock()
# The functions that each active patch replaced, oldest first.
_replaced: list[Functions] = []


def install(functions: Functions) -> None:
    """Puts each of `functions` in its module."""
    with _lock:
        _replaced.append(_read(functions))
        _write(functions)


def uninstall() -> None:
    """Undoes the latest `install`, if there is one."""
    with _lock:
        if _replaced:
            _write(_replaced.pop())


def patched_functions() -> Functions | None:
    """Returns the functions that are in the patched places now, or None if no patch is active."""
    with _lock:
        return _read(_replaced[-1]) if _replaced else None


@contextmanager
def using(functions: Functions | None) -> Iterator[None]:
    """Installs, for a block, what `patched_functions` returned earlier. None suspends any patch."""
    with _lock:
        if functions is None and _replaced:
            functions = _replaced[0]
    if functions is None:
        yield
        return
    # Install them even if they are there already, since another thread's patch may end meanwhile.
    install(functions)
    try:
        yield
    finally:
        uninstall()


def _read(attributes: Iterable[_Attribute]) -> Functions:
    return {(module, name): getattr(module, name) for module, name in attributes}


def _write(functions: Functions) -> None:
    for (module, name), function in functions.items():
        setattr(module, name, function)
