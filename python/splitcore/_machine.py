from typing import Any

from splitcore import _native
from splitcore._numbers import integer


def set_num_threads(n: int) -> None:
    """Sets the thread count of later calls, from 1 to 4096, in place of PyTorch's count."""
    _native.set_num_threads(integer(n, "the thread count"))


def get_num_threads() -> int:
    """The count given to `set_num_threads`, or else PyTorch's if PyTorch is loaded.

    With neither, it is OMP_NUM_THREADS, or else the smaller of CPU affinity and cgroup quota.
    """
    return _native.get_num_threads()


def release_memory() -> None:
    """Frees the workspace and the plan that the calling thread keeps between calls."""
    _native.release_memory()


def info() -> dict[str, Any]:
    """`version`, `isa` (in use), `isas` (usable here, best first), `threads` and `cuda_built`."""
    return _native.info()
