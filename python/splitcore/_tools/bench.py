"""Time the benchmark workloads against other installed libraries and this machine's limits."""

import argparse
import json
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Table

import splitcore as sc
from splitcore._bench.catalog import GROUPS, ON_REQUEST, select_workloads
from splitcore._bench.timing import Limits
from splitcore._bench.workload import OURS, Result, Workload, measure
from splitcore._extras import require
from splitcore._tools.values import whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"the workloads to run, or any of the groups {', '.join(GROUPS)} "
        f"(default: all but {', '.join(ON_REQUEST)})",
    )
    parser.add_argument(
        "--rounds", type=whole_number, default=5, help="rounds of timing (default: 5)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw the sweep's ratios; with no NAME, run the sweep",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.rounds < 1:
        raise ValueError(f"--rounds is {arguments.rounds}; expected at least 1")
    names = arguments.names
    if arguments.plot:
        _check_plot(arguments.plot)
        names = arguments.names or ["sweep"]
    workloads = select_workloads(names)
    if arguments.plot and not any(workload in GROUPS["sweep"] for workload in workloads):
        raise ValueError("--plot draws the sweep; expected no NAME, or one from the sweep")
    rows = measure_and_print(workloads, arguments.rounds, arguments.json)
    if arguments.plot:
        from splitcore._bench.sweep_picture import draw

        facts = sc.info()
        ratios = {row["name"]: row["ratio"] for row in rows}
        draw(ratios, f"{facts['isa']}, {facts['threads']} threads", arguments.plot)


def measure_and_print(
    workloads: list[Workload], rounds: int, as_json: bool
) -> list[dict[str, Any]]:
    """Measures the workloads and the limits, prints the results, and returns a row for each."""
    facts, limits, results = sc.info(), Limits(), []
    errors = Console(stderr=True)
    # Refresh the bar only between rounds: a refresh thread would compete with what is being timed.
    with Progress(
        console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal
    ) as progress:
        task = progress.add_task("", total=len(workloads) * rounds)

        def advance() -> None:
            progress.update(task, advance=1, refresh=True)

        for workload in workloads:
            progress.update(task, description=workload.name, refresh=True)
            results.append(measure(workload, limits, rounds, advance))

    machine = {
        **facts,
        "gflop_per_second": limits.operations_per_second("float32") / 1e9,
        "bfloat16_gflop_per_second": limits.operations_per_second("bfloat16") / 1e9,
        "gbyte_per_second": limits.bytes_per_second / 1e9,
    }
    rows = [_as_dict(result, limits) for result in results]
    if as_json:
        print(json.dumps({"version": 1, "machine": machine, "workloads": rows}, indent=2))
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print(_table(machine, rows))
    return rows


def _check_plot(path: Path) -> None:
    """Checks `--plot` early, so that a mistake does not waste minutes of measuring."""
    require("bench", "matplotlib", "torch")
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ValueError(f"--plot is {path}; expected a .png, .svg or .pdf in a folder that exists")


def _as_dict(result: Result, limits: Limits) -> dict[str, Any]:
    share, limit = result.share_of_limit(limits) or (None, None)
    return {
        "name": result.workload.name,
        "description": result.workload.description,
        "milliseconds": {
            name: {"minimum": timing.minimum * 1e3, "median": timing.median * 1e3}
            for name, timing in result.timings.items()
        },
        "baseline": result.baseline,
        "ratio": result.ratio,
        "share_of_limit": share,
        "limit": limit,
        "scratch_bytes_per_worker": result.scratch_bytes,
        "predicted_milliseconds": result.predicted_seconds and result.predicted_seconds * 1e3,
        "figures": result.figures,
    }


def _table(machine: dict[str, Any], rows: list[dict[str, Any]]) -> Table:
    table = Table(
        title=f"{machine['isa']}, {machine['threads']} threads; limits "
        f"{machine['gflop_per_second']:.0f} GFLOP/s in float32, "
        f"{machine['bfloat16_gflop_per_second']:.0f} in bfloat16, "
        f"and {machine['gbyte_per_second']:.1f} GB/s",
        caption="Milliseconds: minimum (median). MiB is each worker's scratch memory. "
        "The ratio is our speed over that of the * entry.",
        box=None,
    )
    for heading in ("workload", OURS, "predicted", "of limit", "MiB", "beside", "ratio"):
        table.add_column(heading, justify="right" if heading == "ratio" else "left")
    for row in rows:
        times = {
            name: f"{time['minimum']:.4g} ({time['median']:.4g})"
            for name, time in row["milliseconds"].items()
        }
        ours, ratio = times.pop(OURS), row["ratio"]
        scratch = row["scratch_bytes_per_worker"]
        beside = [f"{name}{'*' * (name == row['baseline'])} {times[name]}" for name in times]
        beside += [f"{name}: {value:.4g}" for name, value in row["figures"].items()]
        table.add_row(
            row["name"],
            ours,
            f"{row['predicted_milliseconds']:.4g}" if row["predicted_milliseconds"] else "",
            f"{row['share_of_limit']:.0%} {row['limit']}" if row["limit"] else "",
            "" if scratch is None else f"{scratch / 2**20:.1f}",
            "\n".join(beside),
            "" if ratio is None else f"{ratio:.2f}",
        )
    return table
