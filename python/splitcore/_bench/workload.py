"""A benchmark workload: its contenders, and how they are measured and compared."""

from collections.abc import Callable
from dataclasses import dataclass

from splitcore._bench.timing import Limits, Run, Timing, time_interleaved

OURS = "splitcore"


@dataclass(frozen=True)
class Race:
    """The contenders of one workload, checked and ready to time. One of them is named OURS."""

    runs: dict[str, Run]
    # Names in `runs`. Our speed is compared with the fastest of these that is present.
    baselines: tuple[str, ...]
    # Our work divided by the baseline's. It multiplies `Result.ratio`, to compare throughput.
    work_ratio: float = 1
    operations: float = 0  # The floating-point operations of our call.
    cold_bytes: float = 0  # The bytes that our call must read from memory.
    scratch_bytes: float | None = None  # The plan's workspace, for each worker.
    predicted_seconds: float | None = None  # The planner's cost for the largest share.
    # Returns further checked baselines. They are slow to prepare, and not every caller needs them.
    prepare_peers: Callable[[], dict[str, Run]] = dict
    dtype: str = "float32"  # The inputs' dtype, which decides the limit on `operations`.
    # Returns figures other than times, such as a plan's balance, by names that give their units.
    measure_figures: Callable[[], dict[str, float]] = dict
    # True if our run only prepares for a call, and the baseline is that call.
    prepares_call: bool = False


@dataclass(frozen=True)
class Workload:
    """A named problem to time. Its data is made only when `prepare` is called."""

    name: str
    description: str
    prepare: Callable[[], Race]


@dataclass(frozen=True)
class Result:
    """A workload's timings. `ratio` is our speed divided by that of the `baseline` contender."""

    workload: Workload
    timings: dict[str, Timing]
    baseline: str | None
    ratio: float | None
    operations: float
    dtype: str
    cold_bytes: float
    scratch_bytes: float | None
    predicted_seconds: float | None
    figures: dict[str, float]

    def share_of_limit(self, limits: Limits) -> tuple[float, str] | None:
        """Returns our speed as a fraction of the machine's limit, and which limit that is."""
        if not self.operations and not self.cold_bytes:
            return None
        seconds, limit = limits.least_seconds(self.operations, self.dtype, self.cold_bytes)
        return seconds / self.timings[OURS].minimum, limit


def measure(
    workload: Workload, limits: Limits, rounds: int, advance: Callable[[], object]
) -> Result:
    """Prepares and times a workload. After each round it probes the limits and calls `advance`."""
    race = workload.prepare()

    def after_round() -> None:
        limits.probe()
        advance()

    peers = race.prepare_peers()
    timings = time_interleaved(race.runs | peers, rounds, after_round)
    present = [name for name in (*race.baselines, *peers) if name in timings]
    baseline = min(present, key=lambda name: timings[name].minimum, default=None)
    ratio, figures = None, race.measure_figures()
    if baseline is not None:
        ratio = race.work_ratio * timings[baseline].minimum / timings[OURS].minimum
        if race.prepares_call:
            figures = {"% of the call": 100 / ratio} | figures
    return Result(
        workload,
        timings,
        baseline,
        ratio,
        race.operations,
        race.dtype,
        race.cold_bytes,
        race.scratch_bytes,
        race.predicted_seconds,
        figures,
    )
