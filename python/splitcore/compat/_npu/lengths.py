"""Turns Ascend's lists of lengths or of running totals into one length for each sequence."""

from dataclasses import dataclass
from typing import Any

from splitcore._numbers import integers
from splitcore.compat._arguments import lengths_between


@dataclass
class Batch:
    """The lengths of a call's sequences."""

    q_lens: list[int]
    # Each sequence's own keys, not counting a shared prefix.
    kv_lens: list[int]
    # The rows and columns that a full mask or a bias needs. The columns include a shared prefix.
    rows: int
    columns: int

    @classmethod
    def packed(cls, q_lens: list[int], kv_lens: list[int]) -> "Batch":
        return cls(q_lens, kv_lens, max(q_lens), max(kv_lens))

    @property
    def size(self) -> int:
        return len(self.q_lens)


def non_negative(name: str, values: Any) -> list[int]:
    """Reads a list of integers that must be given, not be empty and have no negative entry."""
    if values is None:
        raise ValueError(f"{name} is missing; expected an entry for each sequence")
    entries = integers(values, name)
    if not entries:
        raise ValueError(f"{name} is empty; expected an entry for each sequence")
    if min(entries) < 0:
        raise ValueError(f"{name} holds {min(entries)}; expected no negative entry")
    return entries


def check_count(name: str, entries: list[int], other_name: str, others: list[int]) -> None:
    if len(entries) != len(others):
        raise ValueError(
            f"{name} has {len(entries)} entries; expected {len(others)}, as {other_name} has"
        )


def check_capacity(name: str, lens: list[int], capacity: int) -> None:
    if max(lens, default=0) > capacity:
        raise ValueError(f"{name} holds {max(lens)}; expected at most the {capacity} stored tokens")


def plain_lengths(name: str, values: Any, batch: int, capacity: int) -> list[int]:
    """Reads the lengths of a padded layout.

    None means `capacity`, one value applies to every sequence, and entries beyond the batch are
    ignored.
    """
    if values is None:
        return [capacity] * batch
    lens = non_negative(name, values)
    if 1 < len(lens) < batch:
        raise ValueError(f"{name} has {len(lens)} entries; expected 1, or at least {batch}")
    lens = lens * batch if len(lens) == 1 else lens[:batch]
    check_capacity(name, lens, capacity)
    return lens


def lengths_of_totals(name: str, totals: list[int], tokens: int, spare: bool = False) -> list[int]:
    """Converts running totals to lengths. They must end at `tokens`, or earlier if `spare`."""
    lens = lengths_between(name, [0, *totals])
    if totals[-1] > tokens or (totals[-1] < tokens and not spare):
        raise ValueError(
            f"{name} ends at {totals[-1]}; expected running totals that end at the {tokens} tokens"
        )
    return lens
