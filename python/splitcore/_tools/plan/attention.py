"""Builds the report of `splitcore plan` for an attention call."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import splitcore as sc
from splitcore import _native
from splitcore._ascend_fields import BATCH_FIELDS
from splitcore._fields import Field, boolean, check_names, read_fields
from splitcore._numbers import integer, integers
from splitcore._tools.plan.input import MASK_KEYS, Request, as_object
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
    plan = _read_plan(request)
    described = [describe_on_machine(plan, request.machine, name) for name in partitioners]
    problem = described[0]["problem"]
    unit = "units" if request.machine["name"] == "ascend" else "ns"
    plans = [_summarise_plan(*pair) for pair in zip(partitioners, described, strict=True)]
    return Report(request, problem, _describe_problem(problem), unit, plans)


def _read_plan(request: Request) -> sc.Plan:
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

    mask = as_object(fields.pop("mask", None) or {}, "mask")
    check_names(mask, MASK_KEYS)
    return sc.plan(**fields, mask=sc.Mask(**mask), workers=1)


def _take(fields: dict[str, Any], wanted: dict[str, Field]) -> dict[str, Any]:
    """Removes the wanted keys from `fields`, and returns their checked values or defaults."""
    return read_fields({key: fields.pop(key) for key in wanted if key in fields}, wanted)


def _describe_problem(problem: dict[str, Any]) -> str:
    def lengths(name: str) -> str:
        values = problem[name] or [0]
        return range_text([min(values), max(values) + 1])

    mask = problem["mask"]
    if mask["left"] is None and mask["right"] in (None, 0):
        masking = "no mask" if mask["right"] is None else "causal"
    else:
        masking = "windowed"
    masking += " after a prefix" if mask["prefix"] else ""
    shared = f" and {problem['shared_prefix_len']} shared" if problem["shared_prefix_len"] else ""
    return (
        f"{counted(len(problem['q_lens']), 'sequence')}, queries {lengths('q_lens')}, "
        f"keys {lengths('kv_lens')}{shared}, {masking}, {problem['q_heads']}/{problem['kv_heads']} "
        f"heads of {problem['head_dim']}, {problem['kv_format'] or problem['dtype']}"
    )


def _rows_in(block: dict[str, Any]) -> int:
    heads, rows = block["kv_heads"], block["rows"]
    return int((heads[1] - heads[0]) * (rows[1] - rows[0]))


def _summarise_plan(partitioner: str, plan: dict[str, Any]) -> PlanSummary:
    """Summarises a plan. A core's share includes its work in both the cascade and main passes."""
    passes = (plan["pooled"], plan)
    idle = {"cost": 0, "items": []}
    cores = list(zip_longest(*(each["workers"] for each in passes), fillvalue=idle))
    core_facts: list[dict[str, int | str]] = []
    for workers in cores:
        items = [item for worker in workers for item in worker["items"]]
        split_rows = sum(_rows_in(item) for item in items if item["split"])
        core_facts.append({"tiles": sum(item["tiles"] for item in items), "split rows": split_rows})
    merges = [merge for each in passes for merge in each["merges"]]
    split_rows = sum(map(_rows_in, merges))
    return PlanSummary(
        partitioner,
        share_costs=[sum(worker["cost"] for worker in workers) for workers in cores],
        facts={"split rows": split_rows, "merges": len(merges)},
        core_facts=core_facts,
        merge_facts=_merge_facts(plan["pooled"], pooled=True) + _merge_facts(plan, pooled=False),
        details={"split_rows": split_rows} | {k: plan[k] for k in ("workers", "merges", "pooled")},
        make_picture=partial(picture_of_tiles, plan),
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
            "rows": range_text(merge["rows"]),
            "parts": merge["parts"],
            "cores": range_text([holders[place(merge)][0], holders[place(merge)][-1] + 1]),
        }
        for merge in one_pass["merges"]
    ]
