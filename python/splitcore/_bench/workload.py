"""One row of the benchmark: what races, and what came of it."""

from collections.abc import Callable
from dataclasses import dataclass

from splitcore._bench.timing import Limits, Run, Timing, time_interleaved

OURS = "splitcore"


@dataclass(frozen=True)
class Race:
    """Contenders whose results have been checked. One of them is OURS."""

    runs: dict[str, Run]
    # The ratio is taken against the fastest of these that is present.
    baselines: tuple[str, ...]
    # Our work over the baseline's, where they differ: the ratio then compares rates.
    work_ratio: float = 1
    operations: float = 0
    cold_bytes: float = 0
    scratch_bytes: float | None = None  # For each worker.
    predicted_seconds: float | None = None  # The planner's largest share.


@dataclass(frozen=True)
class Workload:
    name: str
    description: str
    prepare: Callable[[], Race]


@dataclass(frozen=True)
class Result:
    workload: Workload
    timings: dict[str, Timing]
    baseline: str | None
    ratio: float | None
    operations: float
    cold_bytes: float
    scratch_bytes: float | None
    predicted_seconds: float | None

    def share_of_limit(self, limits: Limits) -> tuple[float, str] | None:
        if not self.operations and not self.cold_bytes:
            return None
        seconds, limit = limits.least_seconds(self.operations, self.cold_bytes)
        return seconds / self.timings[OURS].minimum, limit


def measure(
    workload: Workload, limits: Limits, rounds: int, advance: Callable[[], object]
) -> Result:
    race = workload.prepare()

    def after_round() -> None:
        limits.probe()
        advance()

    timings = time_interleaved(race.runs, rounds, after_round)
    present = [name for name in race.baselines if name in timings]
    baseline = min(present, key=lambda name: timings[name].minimum, default=None)
    ratio = None
    if baseline is not None:
        ratio = race.work_ratio * timings[baseline].minimum / timings[OURS].minimum
    return Result(
        workload,
        timings,
        baseline,
        ratio,
        race.operations,
        race.cold_bytes,
        race.scratch_bytes,
        race.predicted_seconds,
    )
