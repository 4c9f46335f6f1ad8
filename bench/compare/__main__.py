"""Compares the working tree with a commit: the speed of benchmark rows, and the bits of results.

Both builds run the working tree's rows and random calls, each in a process of its own.
"""

import argparse
import math
import statistics
import time

from builds import Build, build_commit
from rich.console import Console
from rich.table import Table

from splitcore._bench.catalog import GROUPS, select_workloads
from splitcore._bench.timing import ROUND_SECONDS, SAMPLE_SECONDS

# Each build is timed at least this often in a round.
_ROUND_SAMPLES = 2


def main() -> None:
    parser = argparse.ArgumentParser(prog="make compare", description=__doc__)
    parser.add_argument("commit", help="the commit to compare with")
    parser.add_argument("rows", nargs="*", help="rows or groups, as for `splitcore bench`")
    parser.add_argument("--rounds", type=int, default=5, help="rounds of timing; 0 times nothing")
    parser.add_argument("--calls", type=int, default=100, help="random calls of each kind")
    arguments = parser.parse_args()
    try:
        rows = [workload.name for workload in select_workloads(arguments.rows)]
        site = build_commit(arguments.commit)
    except ValueError as error:
        parser.error(str(error))
    with Build(site) as old, Build(None) as new:
        if arguments.calls > 0:
            compare_bits(old, new, arguments.calls)
        if arguments.rounds > 0:
            compare_speed(old, new, rows, arguments.rounds)


def compare_bits(old: Build, new: Build, calls: int) -> None:
    table = Table("instruction set", "kind of call", "bits", box=None)
    for isa in new.ask("instruction_sets"):
        before, after = (build.ask("hash_results", isa, calls) for build in (old, new))
        for kind in after:
            seeds = [
                seed for seed, digest in enumerate(after[kind]) if digest != before[kind][seed]
            ]
            differ = f"{len(seeds)} of {len(after[kind])} differ, first the seeds {seeds[:5]}"
            table.add_row(isa, kind, differ if seeds else f"all {len(after[kind])} agree")
    Console().print(table)


def compare_speed(old: Build, new: Build, rows: list[str], rounds: int) -> None:
    """Prints each row as soon as it is timed. A speed above 1 means that the tree is faster."""
    print(f"\n{'row':26}{'commit, ms':>12}{'tree, ms':>12}{'speed':>8}{'by median':>11}")
    missing = old.ask("missing_features")
    untimed = {each.name: missing[group] for group in missing for each in GROUPS[group]}
    speeds = []
    for row in rows:
        if row in untimed:
            print(f"{row:26}not timed, because the commit has no {untimed[row]}")
            continue
        before, after = time_in_turns(old, new, row, rounds)
        speeds.append(min(before) / min(after))
        print(
            f"{row:26}{min(before) * 1e3:12.4g}{min(after) * 1e3:12.4g}{speeds[-1]:8.2f}"
            f"{statistics.median(before) / statistics.median(after):11.2f}",
            flush=True,
        )
    if speeds:
        print(f"{'geometric mean':50}{statistics.geometric_mean(speeds):8.2f}")


def time_in_turns(old: Build, new: Build, row: str, rounds: int) -> tuple[list[float], list[float]]:
    """Samples of seconds per call. The builds take turns, so that both meet the same noise."""
    seconds = max(build.ask("prepare_row", row) for build in (old, new))
    calls = math.ceil(SAMPLE_SECONDS / seconds)
    before: list[float] = []
    after: list[float] = []
    end = time.perf_counter() + rounds * ROUND_SECONDS
    while len(after) < rounds * _ROUND_SAMPLES or time.perf_counter() < end:
        before.append(old.ask("time_row", calls))
        after.append(new.ask("time_row", calls))
    return before, after


main()
