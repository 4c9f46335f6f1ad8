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
from splitcore._tools.values import block_sides, whole_number

# The parsed arguments that are not fields of a problem file.
_NOT_FIELDS = ("file", "partitioner", "compare", "json", "plot", "run")
_NUMBER: dict[str, Any] = {"type": whole_number, "metavar": "N"}
_NUMBERS: dict[str, Any] = {**_NUMBER, "nargs": "+"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", type=Path, help="the problem as JSON; flags override it")

    add = parser.add_argument_group("attention").add_argument
    add("--q-lens", help="queries in each sequence; one number applies to all", **_NUMBERS)
    add(
        "--kv-lens",
        help="keys in each sequence; one number applies to all (default: --q-lens)",
        **_NUMBERS,
    )
    add(
        "--batch",
        help="number of sequences (default: as many as --q-lens or --kv-lens lists)",
        **_NUMBER,
    )
    add("--q-heads", help="number of query heads", **_NUMBER)
    add("--kv-heads", help="number of KV heads (default: --q-heads)", **_NUMBER)
    add("--head-dim", help="head dimension of q and k (default: 128)", **_NUMBER)
    add("--v-dim", help="head dimension of v (default: --head-dim)", **_NUMBER)
    add("--dtype", help="dtype of attention or of a split, such as bf16 (default: float32)")
    add("--kv-format", metavar="FORMAT", help="format of a quantised KV cache, such as int8")
    add("--causal", action="store_const", const=True, help="a causal mask: the same as --right 0")
    add("--left", help="how many keys a query sees before its own position", **_NUMBER)
    add("--right", help="how many keys a query sees after its own position", **_NUMBER)
    add(
        "--align",
        choices=["bottom_right", "top_left"],
        help="the corner at which the mask's diagonal is aligned (default: bottom_right)",
    )
    add("--blocks", metavar="FILE", help="a block mask, as a boolean array in a .npy file")
    add(
        "--block-size",
        type=block_sides,
        metavar="N",
        help="queries and keys in a block: one number, or two, such as 64,128",
    )
    add("--shared-prefix-len", help="number of keys in a prefix of all sequences", **_NUMBER)
    add(
        "--batch-invariant",
        action="store_const",
        const=True,
        help="plan so that a sequence's result does not depend on the rest of the batch",
    )

    add = parser.add_argument_group("split").add_argument
    add("--shape", help="shape of the array to split", **_NUMBERS)
    add("--axis", help="the axis to cut (default: 0)", **_NUMBER)
    add("--sizes", help="length of each piece; one may be -1, for the rest", **_NUMBERS)
    add("--pieces", help="number of equal pieces, in place of --sizes", **_NUMBER)

    add = parser.add_argument_group("machine").add_argument
    add(
        "--machine",
        choices=MACHINES,
        help="the machine to plan for (default: cpu); ascend and h100 need no such hardware",
    )
    add(
        "--cores",
        help="number of cores (default: the thread count for cpu, 24 for ascend, 132 for h100)",
        **_NUMBER,
    )
    add("--tile-rows", help="rows in a tile on Ascend (default: 128)", **_NUMBER)
    add("--tile-keys", help="keys in a tile on Ascend (default: 512)", **_NUMBER)
    add(
        "--row-order",
        choices=ROW_ORDERS,
        help="order of a KV head's rows on Ascend (default: token_major)",
    )
    add(
        "--buffer-bytes",
        help="size of each core's buffer, for a split on Ascend (default: 253952)",
        **_NUMBER,
    )

    output = parser.add_argument_group("output")
    add = output.add_mutually_exclusive_group().add_argument
    add(
        "--partitioner",
        choices=PARTITIONERS,
        help="how to divide the work (default: ascend on an Ascend, else splitcore)",
    )
    add("--compare", action="store_true", help="show every partitioner")
    add = output.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--plot", type=Path, metavar="FILE", help="draw the plan, as .png, .svg or .pdf")
    add("--title", help="title of the report (default: the file's name)")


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
