"""Builds the report of `splitcore plan` for a split.

The tensor is seen as a matrix. The axes before the split axis make the rows, and each piece is a
range of columns. `edges` lists the columns at which the pieces begin, followed by the width.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise, product
from typing import Any

from splitcore import _native
from splitcore._ascend_fields import BUFFER_FIELDS, CUT_FIELDS, read_cuts
from splitcore._fields import Field
from splitcore._numbers import integer
from splitcore._tools.plan.input import Request
from splitcore._tools.plan.report import Box, PlanPicture, PlanSummary, Report, counted, range_text
from splitcore._tools.values import DTYPE_BYTES, read_dtype

PARTITIONERS = ("ascend", "splitcore")

_ELEMENT_FIELDS = {"dtype": Field(read_dtype, None), "element_bytes": Field(integer, None)}
_MOST_EDGES = 64  # The picture marks the edges between pieces only up to this many.

Range = tuple[int, int]  # Half-open.
Region = tuple[Range, Range]  # Rows and columns.


def report(request: Request, partitioners: Sequence[str]) -> Report:
    if request.machine["name"] == "h100":
        raise ValueError("machine is h100; expected cpu or ascend for a split")
    request.check_keys([*CUT_FIELDS, *_ELEMENT_FIELDS])
    problem = read_cuts(request.problem, _ELEMENT_FIELDS)
    if (dtype := problem.pop("dtype")) or problem["element_bytes"] is None:
        given, size = problem["element_bytes"], DTYPE_BYTES[dtype or "float32"]
        if given not in (None, size):
            raise ValueError(f"element_bytes is {given}; expected the {size} of {dtype}")
        problem["element_bytes"] = size
    sizes, axis = _native.ascend_cuts(problem)
    shape = problem["shape"] or [1]
    rows, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    edges = [0, *accumulate(size * inner for size in sizes)]

    fields = {name: field.default for name, field in BUFFER_FIELDS.items()}
    fields |= problem | request.machine
    plans = []
    for name in partitioners:
        if name == "ascend":
            tiling = _native.ascend_split_plan(fields)
            regions = _ascend_regions(tiling, rows, edges)
        elif name == "splitcore":
            cuts = {"shape": shape, "sizes": sizes, "pieces": None, "axis": axis}
            tiling = _native.split_grid(fields | cuts)
            regions = _our_regions(tiling, rows, edges[-1], problem["element_bytes"])
        else:
            raise ValueError(f"partitioner is {name}; expected ascend or splitcore for a split")
        plans.append(_summarise_plan(name, tiling, regions, problem["element_bytes"], rows, edges))
    summary = (
        f"{shape} of {problem['element_bytes']}-byte elements into {counted(len(sizes), 'piece')} "
        f"along axis {axis}: {counted(rows, 'row')} by {counted(edges[-1], 'column')}"
    )
    del problem["sizes" if problem["pieces"] else "pieces"]
    return Report(request, problem, summary, "bytes", plans)


def _our_regions(
    grid: dict[str, Any], rows: int, columns: int, element_bytes: int
) -> list[list[Region]]:
    cuts = [cut // element_bytes for cut in grid["column_cuts_bytes"]]
    if grid["row_cuts"][-1] < rows:  # A split into one piece is planned as one long row.
        return [_run_regions(run, columns) for run in pairwise(cuts)]
    return _grid_regions(grid["row_cuts"], cuts)


def _ascend_regions(plan: dict[str, Any], rows: int, edges: list[int]) -> list[list[Region]]:
    """Each core's regions under Ascend's plan, whose fields depend on its strategy."""
    cores = plan["used_cores"]
    if "column_ends" in plan:
        column_bands = [((0, rows), columns) for columns in pairwise([0, *plan["column_ends"]])]
        return [column_bands[core::cores] for core in range(cores)]
    if "element_bands" in plan:
        return [_run_regions(run, edges[-1]) for run in pairwise(_band_cuts(plan["element_bands"]))]
    if "row_bands" in plan:
        return _grid_regions(_band_cuts(plan["row_bands"]), _band_cuts(plan["column_bands"]))
    return _tile_regions(plan, rows, edges) if cores else []


def _tile_regions(plan: dict[str, Any], rows: int, edges: list[int]) -> list[list[Region]]:
    """Each core's regions for equal pieces.

    Ascend's plan gives only each core's number of tiles, so the tiles are handed out in the order
    of the input.
    """
    height, pieces, columns = (plan[f"{name}_tiles"] for name in ("row", "piece", "column"))

    def row_at(tile: int) -> int:
        return int(min(tile * height["size"], rows))

    def column_at(tile: int) -> int:
        piece_tile, within = divmod(tile, columns["count"])
        return int(
            min(piece_tile * pieces["size"] * edges[1] + within * columns["size"], edges[-1])
        )

    counts = [
        plan["tiles_per_core"] + (core < plan["extra_tiles"]) for core in range(plan["used_cores"])
    ]
    return [
        [
            ((row_at(down[0]), row_at(down[1])), (column_at(across[0]), column_at(across[1])))
            for down, across in _run_regions(run, pieces["count"] * columns["count"])
        ]
        for run in pairwise([0, *accumulate(counts)])
    ]


def _band_cuts(bands: dict[str, int]) -> list[int]:
    indices = range(bands["count"])
    sizes = (bands["large" if index < bands["large_count"] else "small"] for index in indices)
    return [0, *accumulate(sizes)]


def _grid_regions(row_cuts: list[int], column_cuts: list[int]) -> list[list[Region]]:
    return [[region] for region in product(pairwise(row_cuts), pairwise(column_cuts))]


def _run_regions(run: Range, width: int) -> list[Region]:
    """Splits a run of a row-major matrix into a row's end, whole rows and a row's start."""

    def regions(at: int, end: int) -> Iterator[Region]:
        while at < end:
            row, column = divmod(at, width)
            down = max((end - at) // width, 1) if column == 0 else 1
            across = min(end - at, width - column)
            yield (row, row + down), (column, column + across)
            at += down * across

    return list(regions(*run))


def _summarise_plan(
    partitioner: str,
    tiling: dict[str, Any],
    cores: list[list[Region]],
    element_bytes: int,
    rows: int,
    edges: list[int],
) -> PlanSummary:
    def extent(regions: list[Region], axis: int) -> str:
        ranges = [region[axis] for region in regions if region[axis][0] < region[axis][1]]
        return range_text([min(ranges)[0], max(end for _, end in ranges)]) if ranges else ""

    return PlanSummary(
        partitioner,
        share_costs=[
            element_bytes * sum((r[1] - r[0]) * (c[1] - c[0]) for r, c in regions)
            for regions in cores
        ],
        facts={"strategy": tiling["strategy"]},
        core_facts=[{"rows": extent(own, 0), "columns": extent(own, 1)} for own in cores],
        merge_facts=[],
        details={
            "strategy": tiling["strategy"],
            "regions": [[{"rows": r, "columns": c} for r, c in regions] for regions in cores],
        },
        make_picture=partial(_picture_of_regions, cores, rows, edges),
    )


def _picture_of_regions(cores: list[list[Region]], rows: int, edges: list[int]) -> PlanPicture:
    inner_edges = edges[1:-1] if len(edges) <= _MOST_EDGES + 2 else []
    return PlanPicture(
        boxes=[
            Box(core, left, top, right, bottom)
            for core, regions in enumerate(cores)
            for (top, bottom), (left, right) in regions
        ],
        images=[],
        outlines=[Box(0, 0, 0, edges[-1], rows)],
        cuts=[(edge, 0, rows) for edge in inner_edges],
        x_labels={edge: str(edge) for edge in (0, edges[-1])},
        y_labels={row: str(row) for row in (0, rows)},
        x_caption="column" + ("; a black line is the edge of a piece" if inner_edges else ""),
        y_caption="row",
    )
