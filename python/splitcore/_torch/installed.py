"""Keeps the stack of functions that patches have put in `torch.nn.functional`, for every thread."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn import functional

_lock = threading.Lock()
# The function that each active patch replaced, oldest first.
_replaced: list[Any] = []


def install(function: Callable[..., Any]) -> None:
    """Makes `function` the `scaled_dot_product_attention` of `torch.nn.functional`."""
    with _lock:
        _replaced.append(functional.scaled_dot_product_attention)
        functional.scaled_dot_product_attention = function


def uninstall() -> None:
    """Undoes the latest `install`, if there is one."""
    with _lock:
        if _replaced:
            functional.scaled_dot_product_attention = _replaced.pop()


def patched_function() -> Callable[..., Any] | None:
    """Returns the function in `torch.nn.functional`, or None if no patch is active."""
    with _lock:
        return functional.scaled_dot_product_attention if _replaced else None


@contextmanager
def using(function: Callable[..., Any] | None) -> Iterator[None]:
    """Installs, for a block, what `patched_function` returned earlier. None suspends any patch."""
    with _lock:
        if function is None and _replaced:
            function = _replaced[0]
    if function is None:
        yield
        return
    # Install it even if it is there already, since another thread's patch may end during the block.
    install(function)
    try:
        yield
    finally:
        uninstall()
