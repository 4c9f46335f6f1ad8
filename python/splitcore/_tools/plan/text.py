"""Prints a report as tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from splitcore._tools.plan.report import LABELS, PlanSummary, Report

_MOST_MERGES = 24


def print_report(report: Report) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    for line in report.heading():
        console.print(line, soft_wrap=True)
    if len(report.plans) == 1:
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
        table.add_row(*(cell if isinstance(cell, Bar) else str(cell) for cell in row.values()))
    console.print()
    console.print(table)
