"""What `splitcore plan` prints and draws, whether for attention or for a split."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from splitcore._tools.plan.input import FORMAT_VERSION, Request

LABELS = {
    "heads": "whole heads",
    "folded": "triangle folding",
    "ascend": "Ascend's",
    "splitcore": "splitcore",
}
_MODELS = {
    "cpu": "modelled costs",
    "ascend": "its published planner's model, not compared with a device",
    "h100": "a model from published peak figures, not measured",
}
# Control codes, and the bytes of a file name that are not text.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class Box(NamedTuple):
    """One core's part of the work, placed in the picture."""

    core: int
    left: float
    top: float
    right: float
    bottom: float


class Map(NamedTuple):
    """The picture of one plan's work. y grows downwards."""

    boxes: list[Box]
    outlines: list[Box]  # Of all the work there could be. Their core means nothing.
    cuts: list[tuple[float, float, float]]  # x, top and bottom.
    x_labels: dict[float, str]
    y_labels: dict[float, str]
    x_caption: str
    y_caption: str


@dataclass(frozen=True)
class Shares:
    """One partitioner's plan."""

    partitioner: str
    loads: list[int]  # Of each core in use.
    facts: dict[str, int | str]  # Of the whole plan.
    core_facts: list[dict[str, int | str]]
    merge_facts: list[dict[str, int | str]]
    details: dict[str, Any]  # For the JSON.
    lay_out: Callable[[], Map]

    @property
    def largest(self) -> int:
        return max(self.loads, default=0)

    def balance(self, cores: int) -> float:
        """The largest share over the mean of all the cores, idle ones too."""
        return self.largest * cores / sum(self.loads) if self.largest else 1.0


@dataclass(frozen=True)
class Report:
    request: Request
    problem: dict[str, Any]
    summary: str  # Of the problem.
    unit: str  # Of the loads.
    plans: list[Shares]

    @property
    def cores(self) -> int:
        cores: int = self.request.machine["cores"]
        return cores

    def heading(self) -> list[str]:
        """The title, if there is one, then the problem and the machine."""
        machine = self.request.machine
        name = {"cpu": "This CPU", "ascend": "Ascend", "h100": "H100"}[machine["name"]]
        line = f"{name}, {counted(self.cores, 'SM' if machine['name'] == 'h100' else 'core')}"
        if "tile_rows" in machine:
            line += f", tiles of {machine['tile_rows']} x {machine['tile_keys']}"
        if machine["name"] != "cpu":
            line += f" ({_MODELS[machine['name']]})"
        title = _UNPRINTABLE.sub(" ", self.request.title)
        return [text for text in (title, self.summary, line) if text]

    def to_dict(self) -> dict[str, Any]:
        machine = self.request.machine
        return {
            "version": FORMAT_VERSION,
            "title": self.request.title,
            "problem": self.problem,
            "machine": machine | {"model": _MODELS[machine["name"]]},
            "plans": [
                {
                    "partitioner": plan.partitioner,
                    "unit": self.unit,
                    "shares": plan.loads,
                    "largest_share": plan.largest,
                    "balance": plan.balance(self.cores),
                    **plan.details,
                }
                for plan in self.plans
            ],
        }


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def span_text(span: list[int]) -> str:
    """A half-open range, by its first and last."""
    return str(span[0]) if span[1] - span[0] == 1 else f"{span[0]}-{span[1] - 1}"
