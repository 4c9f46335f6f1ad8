"""The report that `splitcore plan` prints or draws, for attention and splits alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from splitcore._tools.plan.input import FORMAT_VERSION, Request

LABELS = {
    "heads": "whole heads",
    "folded": "triangle folding",
    "ascend": "Ascend's",
    "splitcore": "splitcore",
}
# Where each machine's costs come from. The JSON gives this text as `machine.model`.
_COST_SOURCES = {
    "cpu": "modelled costs",
    "ascend": "costs from Ascend's published planner, not compared with a device",
    "h100": "costs from published peak figures, not measured",
}
# Control characters, and the surrogates that stand for undecodable bytes in a file name.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Box(NamedTuple):
    """A rectangle of the picture, showing work that one core does."""

    core: int
    left: float
    top: float
    right: float
    bottom: float


class HeadImage(NamedTuple):
    """One head of one sequence under a block mask, with its queries down and its keys across."""

    cores: npt.NDArray[np.int16]  # The core that has each pixel's work, or -1 if it has none.
    visible: npt.NDArray[np.float64]  # The fraction of each pixel's pairs that is visible.
    queries: int  # The queries and the keys that the pixels span.
    keys: int


class PlanPicture(NamedTuple):
    """The picture of one plan's work. y grows downwards."""

    boxes: list[Box]
    images: list[tuple[Box, HeadImage]]  # With a block mask, these replace the boxes.
    outlines: list[Box]  # All the work there would be without a mask. `core` is unused.
    # Vertical lines, as (x, top, bottom), where a row block is cut between items, or where two of a
    # split's pieces meet.
    cuts: list[tuple[float, float, float]]
    x_labels: dict[float, str]
    y_labels: dict[float, str]
    x_caption: str
    y_caption: str


@dataclass(frozen=True)
class PlanSummary:
    """One partitioner's plan, in the form that the tables, the JSON and the picture need."""

    partitioner: str
    share_costs: list[int]  # One for each core in use, in `Report.unit`.
    facts: dict[str, int | str]  # Table columns for the whole plan.
    core_facts: list[dict[str, int | str]]  # Table columns for each core in use.
    merge_facts: list[dict[str, int | str]]  # Table columns for each merge.
    details: dict[str, Any]  # Further fields for the JSON.
    make_picture: Callable[[], PlanPicture]  # Builds the picture. Called only for --plot.
    # Builds the terminal's map of a block mask, as images by their captions.
    make_map: Callable[[], dict[str, HeadImage]] = dict

    @property
    def largest(self) -> int:
        return max(self.share_costs, default=0)

    def balance(self, cores: int) -> float:
        """The largest share divided by the mean share of all the cores, including idle ones."""
        return self.largest * cores / sum(self.share_costs) if self.largest else 1.0


@dataclass(frozen=True)
class Report:
    request: Request
    problem: dict[str, Any]
    summary: str  # The problem in one line.
    unit: str  # What the shares' costs are measured in.
    plans: list[PlanSummary]
    mask_summary: str = ""  # A block mask in one line.
    details: dict[str, Any] = field(default_factory=dict)  # Further fields for the JSON.

    @property
    def cores(self) -> int:
        cores: int = self.request.machine["cores"]
        return cores

    def heading(self) -> list[str]:
        """The heading's lines: any title, the problem, any block mask, and the machine."""
        machine = self.request.machine
        name = {"cpu": "This CPU", "ascend": "Ascend", "h100": "H100"}[machine["name"]]
        line = f"{name}, {counted(self.cores, 'SM' if machine['name'] == 'h100' else 'core')}"
        if "tile_rows" in machine:
            line += f", tiles of {machine['tile_rows']} x {machine['tile_keys']}"
        if machine["name"] != "cpu":
            line += f" ({_COST_SOURCES[machine['name']]})"
        title = _UNPRINTABLE.sub(" ", self.request.title)
        return [text for text in (title, self.summary, self.mask_summary, line) if text]

    def to_dict(self) -> dict[str, Any]:
        machine = self.request.machine
        return {
            "version": FORMAT_VERSION,
            "title": self.request.title,
            "problem": self.problem,
            "machine": machine | {"model": _COST_SOURCES[machine["name"]]},
            **self.details,
            "plans": [
                {
                    "partitioner": plan.partitioner,
                    "unit": self.unit,
                    "shares": plan.share_costs,
                    "largest_share": plan.largest,
                    "balance": plan.balance(self.cores),
                    **plan.details,
                }
                for plan in self.plans
            ],
        }


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def range_text(bounds: list[int]) -> str:
    """Writes a half-open range with an inclusive end: [2, 5] is "2-4", and [2, 3] is "2"."""
    return str(bounds[0]) if bounds[1] - bounds[0] == 1 else f"{bounds[0]}-{bounds[1] - 1}"
