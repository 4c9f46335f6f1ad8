"""Times contenders in turns, and measures the machine's peak arithmetic and memory throughput."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from splitcore import _native

Run = Callable[[], object]

# The least total size of the data that a cold run cycles through, so that it is not in the caches.
COLD_BYTES = 256 << 20
# A sample repeats its call enough times to last about this long.
SAMPLE_SECONDS = 0.015
# A round lasts at least this long. Noise comes in bursts, so quick runs take many turns in a round.
ROUND_SECONDS = 0.4
# The pause before each sample, in which the previous contender's threads stop spinning.
SETTLE_SECONDS = 0.02


@dataclass(frozen=True)
class Timing:
    """The least and the median time of one call, in seconds."""

    minimum: float
    median: float


def seconds_per_call(run: Run, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def time_interleaved(
    runs: Mapping[str, Run], rounds: int, after_round: Callable[[], object] = lambda: None
) -> dict[str, Timing]:
    """Times the runs in turn, so that all of them meet the same noise."""
    # The seconds of each run's latest call, which set the length of its next sample. A first call
    # is often slow, and a sample of too few calls would mostly time the waking of threads.
    latest = {name: seconds_per_call(run, 1) for name, run in runs.items()}
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        end = time.perf_counter() + ROUND_SECONDS
        while time.perf_counter() < end:
            for name, run in runs.items():
                time.sleep(SETTLE_SECONDS)
                latest[name] = seconds_per_call(run, math.ceil(SAMPLE_SECONDS / latest[name]))
                samples[name].append(latest[name])
        after_round()
    return {name: Timing(min(each), statistics.median(each)) for name, each in samples.items()}


class Limits:
    """The best arithmetic rates and memory bandwidth seen so far, on all threads."""

    def __init__(self) -> None:
        self.bytes_per_second = 0.0
        self._multiply_add_rate = 0.0
        self._bfloat16_dot_rate = 0.0
        self._memory = np.ones(2 * COLD_BYTES, np.uint8)

    def probe(self) -> None:
        """Measures the limits once more, and keeps the best of each."""
        _native.run_multiply_adds()  # Wakes the threads.
        self._multiply_add_rate = max(self._multiply_add_rate, _rate(_native.run_multiply_adds))
        self._bfloat16_dot_rate = max(self._bfloat16_dot_rate, _rate(_native.run_bfloat16_dots))
        seconds = seconds_per_call(lambda: _native.read_memory(self._memory), 1)
        self.bytes_per_second = max(self.bytes_per_second, self._memory.nbytes / seconds)

    def operations_per_second(self, dtype: str) -> float:
        """Returns the rate of the fastest instruction that multiplies this dtype exactly.

        That is the float32 multiply-add, unless the CPU has a faster dot product for the dtype.
        """
        return max(self._multiply_add_rate, self._bfloat16_dot_rate if dtype == "bfloat16" else 0)

    def least_seconds(self, operations: float, dtype: str, cold_bytes: float) -> tuple[float, str]:
        """Returns the least time that the limits allow, and which limit sets that time."""
        return max(
            (operations / self.operations_per_second(dtype), "compute"),
            (cold_bytes / self.bytes_per_second, "memory"),
        )


def _rate(count_operations: Callable[[], float]) -> float:
    start = time.perf_counter()
    return count_operations() / (time.perf_counter() - start)
