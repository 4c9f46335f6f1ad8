"""Prints a report as tables, with a map of any block mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

from splitcore._tools.plan.report import LABELS, HeadImage, PlanSummary, Report

_MOST_MERGES = 24
# The map's characters, from a place with no visible pair to the densest one.
_SHADES, _ASCII_SHADES = " ░▒▓█", " .:*#"
_CORE_COLOURS = ("blue", "yellow", "green", "red", "magenta", "cyan")


def print_report(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for line in report.heading():
        console.print(line, soft_wrap=True)
    if len(report.plans) == 1:
        _print_map(console, report.plans[0].make_map())
        _print_details(console, report, report.plans[0])
    largest = max(plan.largest for plan in report.plans)
    totals = [
        {
            "partitioner": LABELS[plan.partitioner],
            "cores": len(plan.share_costs),
            **plan.facts,
            "largest": plan.largest,
            "balance": f"{plan.balance(report.cores):.3f}",
            "": Bar(largest, 0, plan.largest, width=10),
        }
        for plan in report.plans
    ]
    _print_table(console, totals)
    console.print(f"\nBalance is the largest share ({report.unit}) over the mean of all cores.")


def _print_map(console: Console, images: dict[str, HeadImage]) -> None:
    """Prints each image with a character for each pixel, and its caption beside its first line."""
    if not images:
        return
    symbols = _ASCII_SHADES if console.options.ascii_only else _SHADES
    margin = max(map(len, images))
    densest = max(image.visible.max(initial=0) for image in images.values()) or 1
    console.print("\nThe first heads, with queries down and keys across. Hidden pairs are blank,")
    console.print(f"and {symbols[-1]} means that up to {100 * densest:.3g}% are visible.")
    for caption, image in images.items():
        shades = np.ceil(image.visible / densest * (len(symbols) - 1)).astype(int)
        for index, row in enumerate(zip(shades, image.cores, strict=True)):
            characters = [
                (symbols[shade], _CORE_COLOURS[core % len(_CORE_COLOURS)])
                for shade, core in zip(*row, strict=True)
            ]
            label = "" if index else caption
            console.print(Text.assemble(f"{label:>{margin}} |", *characters, "|"), soft_wrap=True)


def _print_details(console: Console, report: Report, plan: PlanSummary) -> None:
    total = sum(plan.share_costs) or 1
    cores = [
        {
            "core": core,
            **facts,
            report.unit: cost,
            "share": f"{cost / total:.1%}",
            "": Bar(plan.largest, 0, cost, width=16),
        }
        for core, (cost, facts) in enumerate(zip(plan.share_costs, plan.core_facts, strict=True))
    ]
    _print_table(console, cores)
    merges = [{"merge": index, **facts} for index, facts in enumerate(plan.merge_facts)]
    _print_table(console, merges[:_MOST_MERGES])
    if len(merges) > _MOST_MERGES:
        console.print(f" and {len(merges) - _MOST_MERGES} more; --json has them all")


def _print_table(console: Console, rows: Sequence[Mapping[str, Any]]) -> None:
    if not rows:
        return
    table = Table(box=None)
    for heading in rows[0]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(_printable(console, cell) for cell in row.values()))
    console.print()
    console.print(table)


def _printable(console: Console, cell: object) -> Bar | str:
    """Returns a cell as text or as a bar. A bar is left out if the output cannot encode it."""
    if not isinstance(cell, Bar):
        return str(cell)
    return "" if console.options.ascii_only else cell
