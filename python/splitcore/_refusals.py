"""Tells the library's own errors from those that a signal handler raises during a call."""

from traceback import walk_tb

_OWN_PACKAGES = ("splitcore", "torch", "numpy")


def is_refusal(error: BaseException) -> bool:
    """Returns whether the error arose in splitcore, or in an array library that it called.

    When splitcore refuses a call, the PyTorch and transformers adapters catch the error and fall
    back to the original attention. An error from a signal handler, such as a timeout's, may have
    the same type, but must reach the caller.
    """
    *_, (innermost, _) = walk_tb(error.__traceback__)
    return innermost.f_globals.get("__name__", "").partition(".")[0] in _OWN_PACKAGES
