"""Tells the library's own errors from those that a signal handler raises during a call."""

from traceback import walk_tb

_OWN_PACKAGES = ("splitcore", "torch", "numpy")


def is_refusal(error: BaseException) -> bool:
    """Whether the error arose in our code, or in an array library that our code called.

    A drop-in passes a refused call on to the original. A handler's error, such as that of a
    timeout, may have the same type, and must reach the caller.
    """
    *_, (innermost, _) = walk_tb(error.__traceback__)
    return innermost.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES
