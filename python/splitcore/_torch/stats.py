"""Counts the calls that a drop-in served, and those that it passed on to the original."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """`served` calls ran on splitcore. `passed_on` holds those left to the original, by reason."""

    served: int
    passed_on: dict[str, int]


class CallCounts(defaultdict[str | None, int]):
    """Numbers of calls by the reason for passing them on. The key None stands for served."""

    def __init__(self) -> None:
        super().__init__(int)

    def read(self, reset: bool) -> Stats:
        passed_on = dict(self)
        if reset:
            self.clear()
        served = passed_on.pop(None, 0)
        return Stats(served, {str(reason): count for reason, count in passed_on.items()})


_sdpa_calls = CallCounts()


def stats(*, reset: bool = False) -> Stats:
    """The calls from all threads since the last reset. `reset` starts the next count."""
    return _sdpa_calls.read(reset)


def count_call(reason: str | None) -> None:
    """Counts one call of `scaled_dot_product_attention`."""
    _sdpa_calls[reason] += 1


# Dynamo then runs it while tracing, and does not recompile for each value of a count. This is
# torch.compiler.assume_constant_result, less the second that it takes to import Dynamo.
count_call._dynamo_marked_constant = True  # type: ignore[attr-defined]
