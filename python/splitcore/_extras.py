"""Checks for the optional dependencies that splitcore's pip extras install."""

from importlib.util import find_spec


def installed(*modules: str) -> bool:
    return all(find_spec(module) is not None for module in modules)


def require(extra: str, *modules: str, needed_by: str | None = None) -> None:
    """Raises an ImportError that names the pip `extra`, unless all of `modules` are installed.

    `needed_by` is the splitcore module that needs them. It defaults to the name of the extra.
    """
    if not installed(*modules):
        raise ImportError(
            f"splitcore.{needed_by or extra} needs {' and '.join(modules)}: "
            f"pip install 'splitcore[{extra}]'"
        )
