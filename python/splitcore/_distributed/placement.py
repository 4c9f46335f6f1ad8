"""Which tokens of a sequence each rank holds. In this package, those tokens are its "share"."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

import torch

Order = Literal["zigzag", "contiguous"]


def check_order(order: object) -> Order:
    """Returns `order` if it is "zigzag" or "contiguous", and raises otherwise.

    There is no default, because the shares' lengths do not show how the sequence was sharded.
    """
    if order == "zigzag":
        return "zigzag"
    if order == "contiguous":
        return "contiguous"
    raise ValueError(
        f"order is {'missing' if order is None else repr(order)}; expected order='zigzag' for "
        "shares that shard made by default, or order='contiguous' if rank r holds the r-th run "
        "of tokens, as after chunk or split"
    )


def even_lengths(total: int, ranks: int) -> tuple[int, ...]:
    """Divides `total` into lengths that differ by at most 1, the longer ones first."""
    return tuple(total // ranks + (rank < total % ranks) for rank in range(ranks))


def consecutive_runs(lengths: tuple[int, ...]) -> list[range]:
    """Returns ranges of these lengths, laid end to end from 0."""
    return [range(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def slice_of(tensor: torch.Tensor, axis: int, wanted: range, first: int = 0) -> torch.Tensor:
    """Returns a view of the positions `wanted` along `axis`.

    Positions are those of the whole sequence, or of all the heads. `tensor` starts at `first`.
    """
    return tensor.narrow(axis, wanted.start - first if wanted else 0, len(wanted))


@dataclass(frozen=True)
class Placement:
    """The positions in the whole sequence of each rank's share, as runs of consecutive tokens.

    A contiguous share is one run, and the sequence is those runs in the order of the ranks.

    A zigzag share is two runs. With 3 ranks, the sequence is cut into 6 runs, which go to ranks
    0, 1, 2, 2, 1, 0. Each rank thus holds an early run, whose causal queries see few keys, together
    with a late one, whose queries see many.
    """

    order: Order
    lengths: tuple[int, ...]  # The number of tokens in each rank's share.

    @property
    def total(self) -> int:
        return sum(self.lengths)

    def runs(self) -> list[tuple[range, ...]]:
        """For each rank, the positions of its runs."""
        if self.order == "contiguous":
            return [(run,) for run in consecutive_runs(self.lengths)]
        runs: list[tuple[range, ...]] = []
        front, back = 0, self.total
        for length in self.lengths:
            early = range(front, front + (length + 1) // 2)
            late = range(back - length // 2, back)
            runs.append((early, late))
            front, back = early.stop, late.start
        return runs

    def sequence_views(self, sequence: torch.Tensor, axis: int) -> list[list[torch.Tensor]]:
        """For each rank, views of its runs within the whole sequence."""
        return [[slice_of(sequence, axis, run) for run in runs] for runs in self.runs()]

    def share_views(self, share: torch.Tensor, axis: int) -> list[torch.Tensor]:
        """Views of the runs within one rank's share."""
        return [share] if self.order == "contiguous" else list(share.tensor_split(2, axis))

    def check_lengths(self, name: str) -> None:
        """Raises if zigzag shares do not have the lengths that `shard` gives.

        Contiguous shares may have any lengths.
        """
        expected = even_lengths(self.total, len(self.lengths))
        if self.order == "zigzag" and self.lengths != expected:
            raise ValueError(
                f"the shares of {name} have lengths {list(self.lengths)}; expected "
                f"{list(expected)}, as shard cuts {self.total} tokens, or order='contiguous' if "
                "rank r holds the r-th run"
            )
