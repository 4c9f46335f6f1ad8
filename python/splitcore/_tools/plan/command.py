"""Show how an attention call or a split is divided among a machine's cores."""

import argparse
import json
from pathlib import Path
from typing import Any

from splitcore._ascend_fields import ROW_ORDERS
from splitcore._extras import installed
from splitcore._tools.plan import attention, split
from splitcore._tools.plan.input import MACHINES, Request, read_request
from splitcore._tools.plan.machines import PARTITIONERS
from splitcore._tools.plan.report import Report
from splitcore._tools.plan.text import print_report
from splitcore._tools.values import whole_number

# The parsed arguments that describe neither the problem nor the machine.
_NOT_FIELDS = ("file", "partitioner", "compare", "json", "plot", "run")
_NUMBER: dict[str, Any] = {"type": whole_number, "metavar": "N"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help="the problem as JSON; flags override it")

    add = parser.add_argument_group("attention").add_argument
    add("--q-lens", nargs="+", help="one for all sequences, or one for each", **_NUMBER)
    add("--kv-lens", nargs="+", help="likewise (default: the query lengths)", **_NUMBER)
    add("--batch", help="default: the length of the longer list", **_NUMBER)
    add("--q-heads", **_NUMBER)
    add("--kv-heads", help="default: the query heads", **_NUMBER)
    add("--head-dim", help="default: 128", **_NUMBER)
    add("--v-dim", help="default: the head dimension", **_NUMBER)
    add("--dtype", help="such as bfloat16 or bf16; also for a split (default: float32)")
    add("--kv-format", metavar="FORMAT", help="of a quantised cache, such as int8")
    add("--causal", action="store_const", const=True, help="the same as --right 0")
    add("--left", help="how many keys a query sees before its own", **_NUMBER)
    add("--right", help="and after it", **_NUMBER)
    add("--align", choices=["bottom_right", "top_left"])
    add("--shared-prefix-len", **_NUMBER)
    add("--batch-invariant", action="store_const", const=True)

    add = parser.add_argument_group("split").add_argument
    add("--shape", nargs="+", **_NUMBER)
    add("--axis", help="default: 0", **_NUMBER)
    add("--sizes", nargs="+", help="one may be -1, for the rest", **_NUMBER)
    add("--pieces", help="a number of equal pieces", **_NUMBER)

    add = parser.add_argument_group("machine").add_argument
    add("--machine", choices=MACHINES, help="default: cpu. The other two are models")
    add("--cores", help="default: the threads; Ascend 24; H100 132", **_NUMBER)
    add("--tile-rows", help="Ascend only (default: 128)", **_NUMBER)
    add("--tile-keys", help="Ascend only (default: 512)", **_NUMBER)
    add("--row-order", choices=ROW_ORDERS, help="Ascend only (default: token_major)")
    add("--buffer-bytes", help="for a split on Ascend (default: 253952)", **_NUMBER)

    output = parser.add_argument_group("output")
    add = output.add_mutually_exclusive_group().add_argument
    add("--partitioner", choices=PARTITIONERS, help="default: ascend on an Ascend, else splitcore")
    add("--compare", action="store_true", help="show every partitioner")
    add = output.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the plan, as .png, .svg or .pdf")
    add("--title", help="default: the file's name")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot and not installed("matplotlib"):
        raise RuntimeError("--plot needs matplotlib: pip install 'splitcore[plot]'")
    flags = {
        name: value
        for name, value in vars(arguments).items()
        if value is not None and name not in _NOT_FIELDS
    }
    if flags.pop("causal", False) and flags.setdefault("right", 0) != 0:
        raise ValueError(f"--right is {flags['right']}; expected 0 or no --right with --causal")
    try:
        report = _report(read_request(arguments.file, flags), arguments)
    except TypeError as error:  # A wrong type comes from the user's input, so it is not a bug.
        raise ValueError(error) from None
    if arguments.plot:
        from splitcore._tools.plan.picture import draw

        draw(report, arguments.plot)
    if arguments.json:
        print(json.dumps(report.to_dict()))
    else:
        print_report(report)


def _report(request: Request, arguments: argparse.Namespace) -> Report:
    kind = split if request.is_split else attention
    usual = "ascend" if request.machine["name"] == "ascend" else "splitcore"
    partitioners = kind.PARTITIONERS if arguments.compare else [arguments.partitioner or usual]
    report: Report = kind.report(request, partitioners)
    return report
