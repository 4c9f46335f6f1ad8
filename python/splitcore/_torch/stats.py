"""Counts the calls that a drop-in served, and those that it passed on to the original."""

from collections import defaultdict
from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    """Counts of a drop-in's calls.

    `served` is the number that ran on splitcore. `passed_on` maps each reason to the number that
    went to the original function for that reason.
    """

    served: int
    passed_on: dict[str, int]


class CallCounts(defaultdict[str | None, int]):
    """Counts calls by the reason for passing them on. Served calls are counted under None."""

    def __init__(self) -> None:
        super().__init__(int)

    def read(self, reset: bool) -> Stats:
        passed_on = dict(self)
        if reset:
            self.clear()
        served = passed_on.pop(None, 0)
        return Stats(served, {str(reason): count for reason, count in passed_on.items()})


_torch_calls = CallCounts()


def stats(*, reset: bool = False) -> Stats:
    """Counts the calls of the drop-ins in `splitcore.torch` since the last reset, in all threads.

    With `reset`, the counts return to zero after they are read.
    """
    return _torch_calls.read(reset)


def count_call(reason: str | None) -> None:
    """Counts one call of a drop-in in `splitcore.torch`."""
    _torch_calls[reason] += 1


# This mark makes Dynamo run `count_call` while tracing, and not recompile whenever a count changes.
# `torch.compiler.assume_constant_result` sets the same mark, but imports Dynamo, which takes a
# second.
count_call._dynamo_marked_constant = True  # type: ignore[attr-defined]
