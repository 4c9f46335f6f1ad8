from typing import Any

from splitcore import _native
from splitcore._numbers import integer


def set_num_threads(n: int) -> None:
    """Sets how many threads later calls use, from 1 to 4096."""
    _native.set_num_threads(integer(n, "the thread count"))


def get_num_threads() -> int:
    """At first OMP_NUM_THREADS if it is set, else the smaller of CPU affinity and cgroup quota."""
    return _native.get_num_threads()


def info() -> dict[str, Any]:
    """`version`, `isa` (in use), `isas` (usable here, best first), `threads` and `cuda_built`."""
    return _native.info()
