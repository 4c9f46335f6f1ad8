"""Builds the report of `splitcore plan` for an attention call."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import splitcore as sc
from splitcore import _native
from splitcore._ascend_fields import BATCH_FIELDS
from splitcore._fields import Field, boolean, check_names, read_fields
from splitcore._numbers import integer, integers
from splitcore._tools.plan.block_file import read_blocks
from splitcore._tools.plan.block_map import BlockMap
from splitcore._tools.plan.input import MASK_KEYS, Request, as_object
from splitcore._tools.plan.kept_blocks import KeptBlocks
from splitcore._tools.plan.machines import PARTITIONERS, describe_on_machine
from splitcore._tools.plan.report import PlanSummary, Report, counted, range_text
from splitcore._tools.plan.tile_map import picture_of_tiles
from splitcore._tools.values import read_dtype

__all__ = ["PARTITIONERS", "report"]

# The most KV heads over all sequences, and the most query rows. A larger plan would be too large to
# show, and slow to make.
_MAX_HEADS = 1 << 20
_MAX_ROWS = 1 << 27

_PLAN_KEYS = [
    key for key in inspect.signature(sc.plan).parameters if key not in ("device", "workers")
]
# The arguments of `sc.plan` that may be added to a problem in Ascend's form, which lacks them.
_WIDTH_KEYS = ["head_dim", "v_dim", "dtype", "kv_format"]


def _lengths(value: Any, name: str) -> list[int]:
    return integers(value if isinstance(value, list) else [value], name)


_PROBLEM_FIELDS = {
    "batch": Field(integer, None),
    "q_lens": Field(_lengths),
    "kv_lens": Field(_lengths, None),
    "q_heads": Field(integer),
    "kv_heads": Field(integer, None),
    "head_dim": Field(integer, 128),
    "dtype": Field(read_dtype, "float32"),
    "batch_invariant": Field(boolean, False),
}


def report(request: Request, partitioners: Sequence[str]) -> Report:
    plan, mask = _read_plan(request)
    described = [describe_on_machine(plan, request.machine, name) for name in partitioners]
    problem = described[0]["problem"]
    unit = "units" if request.machine["name"] == "ascend" else "ns"
    kept = None if mask.blocks is None else KeptBlocks(problem, mask.blocks)
    plans = [_summarise_plan(*pair, kept) for pair in zip(partitioners, described, strict=True)]
    if kept is None:
        return Report(request, problem, _describe_problem(problem), unit, plans)
    # An absolute path lets the JSON be read back from any folder.
    problem["mask"]["blocks"] = str(Path(request.problem["mask"]["blocks"]).absolute())
    return Report(request, problem, _describe_problem(problem), unit, plans, *_mask_facts(kept))


def _read_plan(request: Request) -> tuple[sc.Plan, sc.Mask]:
    """Checks the request's problem, in our form or in Ascend's, and plans it for one worker.

    The plan only carries the checked problem. `describe_on_machine` plans it again for the machine.
    """
    fields = dict(request.problem)
    if request.in_ascend_form:
        request.check_keys([*BATCH_FIELDS, *_WIDTH_KEYS])
        fields |= _native.ascend_problem(_take(fields, BATCH_FIELDS))
    else:
        request.check_keys([*_PLAN_KEYS, "batch"])
    fields |= _take(fields, _PROBLEM_FIELDS)
    if fields["q_heads"] < 1:
        raise ValueError(f"q_heads is {fields['q_heads']}; expected 1 or more")
    for name, stand_in in (("kv_lens", "q_lens"), ("kv_heads", "q_heads")):
        if fields[name] is None:
            fields[name] = fields[stand_in]

    if (batch := fields.pop("batch")) is None:
        batch = max(len(fields["q_lens"]), len(fields["kv_lens"]))
    if not 0 <= batch <= (most := _MAX_HEADS // max(min(fields["kv_heads"], _MAX_HEADS), 1)):
        raise ValueError(f"batch is {batch}; expected 0 to {most} with these KV heads")
    for name in ("q_lens", "kv_lens"):
        if len(lens := fields[name]) not in (1, batch):
            raise ValueError(f"{name} has {len(lens)} entries; expected 1 or {batch}")
        fields[name] = lens * batch if len(lens) == 1 else lens
    if (rows := sum(map(abs, fields["q_lens"])) * fields["q_heads"]) > _MAX_ROWS:
        raise ValueError(f"q_lens and q_heads make {rows} rows; expected at most {_MAX_ROWS}")

    mask_fields = as_object(fields.pop("mask", None) or {}, "mask")
    check_names(mask_fields, MASK_KEYS)
    mask = replace(sc.Mask(**mask_fields), blocks=read_blocks(mask_fields))
    return sc.plan(**fields, mask=mask, workers=1), mask


def _take(fields: dict[str, Any], wanted: dict[str, Field]) -> dict[str, Any]:
    """Removes the wanted keys from `fields`, and returns their checked values or defaults."""
    return read_fields({key: fields.pop(key) for key in wanted if key in fields}, wanted)


def _describe_problem(problem: dict[str, Any]) -> str:
    def lengths(name: str) -> str:
        values = problem[name] or [0]
        return range_text([min(values), max(values) + 1])

    mask = problem["mask"]
    if mask["left"] is None and mask["right"] in (None, 0):
        unbounded = "block mask" if "block_size" in mask else "no mask"
        masking = unbounded if mask["right"] is None else "causal"
    else:
        masking = "windowed"
    masking += " after a prefix" if mask["prefix"] else ""
    shared = f" and {problem['shared_prefix_len']} shared" if problem["shared_prefix_len"] else ""
    return (
        f"{counted(len(problem['q_lens']), 'sequence')}, queries {lengths('q_lens')}, "
        f"keys {lengths('kv_lens')}{shared}, {masking}, {problem['q_heads']}/{problem['kv_heads']} "
        f"heads of {problem['head_dim']}, {problem['kv_format'] or problem['dtype']}"
    )


def _mask_facts(kept: KeptBlocks) -> tuple[str, dict[str, Any]]:
    """Returns a block mask's line of the heading, and its fields of the JSON."""
    visible = kept.visible_pairs()
    density = visible / max(kept.q_heads * sum(q * k for q, k in kept.lengths), 1)
    line = f"{kept.grid[0]} x {kept.grid[1]} blocks of {kept.block_queries} x {kept.block_keys}"
    # Blocks to spare are allowed, but may mean that the block size is wrong.
    sides = zip(kept.given_grid, kept.grid, strict=True)
    spare = [max(given - max(used, 1), 0) for given, used in sides]
    if any(spare):
        line += f" (only a corner of the file's {kept.given_grid[0]} x {kept.given_grid[1]})"
    line += f", {visible:,} visible pairs, density {100 * density:.3g}%"
    grids = {"grid": list(kept.grid), "spare_blocks": spare}
    return line, {"visible_pairs": visible, "density": density, **grids}


def _rows_in(block: dict[str, Any]) -> int:
    (first, end), step = block["rows"], block.get("row_step", 1)
    return len(range(*block["kv_heads"])) * len(range(first, end, step))


def _rows_text(block: dict[str, Any]) -> str:
    return range_text(block["rows"]) + (f" by {block['row_step']}" if "row_step" in block else "")


def _summarise_plan(partitioner: str, plan: dict[str, Any], kept: KeptBlocks | None) -> PlanSummary:
    """Summarises a plan. A core's share includes its work in both the cascade and main passes."""
    passes = (plan["pooled"], plan)
    idle = {"cost": 0, "items": []}
    cores = list(zip_longest(*(each["workers"] for each in passes), fillvalue=idle))
    core_facts: list[dict[str, int | str]] = []
    for workers in cores:
        items = [item for worker in workers for item in worker["items"]]
        split_rows = sum(_rows_in(item) for item in items if item["split"])
        tiles = sum(item["tiles"] if kept is None else kept.tiles_in(item) for item in items)
        core_facts.append({"tiles": tiles, "split rows": split_rows})
    merges = [merge for each in passes for merge in each["merges"]]
    split_rows = sum(map(_rows_in, merges))
    block_map = None if kept is None else BlockMap(plan, kept)
    return PlanSummary(
        partitioner,
        share_costs=[sum(worker["cost"] for worker in workers) for workers in cores],
        facts={"split rows": split_rows, "merges": len(merges)},
        core_facts=core_facts,
        merge_facts=_merge_facts(plan["pooled"], pooled=True) + _merge_facts(plan, pooled=False),
        details={"split_rows": split_rows} | {k: plan[k] for k in ("workers", "merges", "pooled")},
        make_picture=partial(picture_of_tiles, plan) if block_map is None else block_map.picture,
        make_map=dict if block_map is None else block_map.terminal_images,
    )


def _merge_facts(one_pass: dict[str, Any], pooled: bool) -> list[dict[str, int | str]]:
    """One table row for each merge of a pass. `pooled` is true for the cascade pass."""

    def place(block: dict[str, Any]) -> tuple[int, ...]:
        return block["sequence"], block["kv_heads"][0], block["rows"][0]

    holders = defaultdict(list)
    for core, worker in enumerate(one_pass["workers"]):
        for item in worker["items"]:
            if item["split"]:
                holders[place(item)].append(core)
    return [
        {
            "sequence": "pooled" if pooled else merge["sequence"],
            "KV heads": range_text(merge["kv_heads"]),
            "rows": _rows_text(merge),
            "parts": merge["parts"],
            "cores": range_text([holders[place(merge)][0], holders[place(merge)][-1] + 1]),
        }
        for merge in one_pass["merges"]
    ]
