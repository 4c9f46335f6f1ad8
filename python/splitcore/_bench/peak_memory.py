"""Measures how much memory a call needs, by the peak of the process's resident memory."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import splitcore as sc
from splitcore._arrays import Array


def extra_bytes(call: Callable[[], Array]) -> int | None:
    """Returns the most memory that a call adds beyond its result. It needs Linux and glibc."""
    # Memory that splitcore or malloc has kept is already resident, so its reuse would not show.
    sc.release_memory()
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # Lowers the peak to the present size.
    except OSError:
        return None
    before = _peak_bytes()
    result = call()
    return _peak_bytes() - before - int(result.nbytes)


def _peak_bytes() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10
