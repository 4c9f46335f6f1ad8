"""Every partitioner's plan for every machine covers the problem, and has the right costs."""

import itertools
from collections import Counter

import numpy as np
import pytest

import splitcore as sc
from ascend_reference import lengths, load_cases, random_fields, units_of, window
from reference import visible_pairs
from splitcore import _native
from splitcore._ascend_fields import BATCH_FIELDS
from splitcore._fields import read_fields
from splitcore._tools.plan.machines import PARTITIONERS, describe_on_machine

WIDTH = 8


def for_ascend(fields, partitioner):
    """The description of the partitioner's plan for an Ascend problem."""
    batch = read_fields({key: fields.get(key) for key in BATCH_FIELDS}, BATCH_FIELDS)
    problem = _native.ascend_problem(batch)
    plan = sc.plan(**problem | {"mask": sc.Mask(**problem["mask"])}, head_dim=WIDTH)
    return describe_on_machine(plan, {"name": "ascend", **fields}, partitioner)


def costs_of(plan):
    return [worker["cost"] for worker in plan["workers"]]


def check_coverage(plan, mask, head_major=False):
    """Each visible pair lies in exactly one item, and each row is written once or merged."""
    problem = plan["problem"]
    group, shared = problem["q_heads"] // problem["kv_heads"], problem["shared_prefix_len"]
    lens = list(zip(problem["q_lens"], problem["kv_lens"], strict=True))
    visits = [np.zeros((problem["kv_heads"], q * group, shared + k), int) for q, k in lens]
    writes = [np.zeros(each.shape[:2], int) for each in visits]
    parts = Counter()

    def rows_of(block):
        return slice(*block["kv_heads"]), slice(*block["rows"])

    def name_of(block):
        return block["sequence"], *block["kv_heads"], *block["rows"]

    for item in (item for worker in plan["workers"] for item in worker["items"]):
        rows = visits[item["sequence"]][rows_of(item)]
        rows[..., slice(*item["keys"])] += 1
        rows[..., slice(*item.get("skipped", (0, 0)))] -= 1
        if item["split"]:
            parts[name_of(item)] += 1
        else:
            writes[item["sequence"]][rows_of(item)] += 1
    assert parts == {name_of(merge): merge["parts"] for merge in plan["merges"]}
    for merge in plan["merges"]:
        writes[merge["sequence"]][rows_of(merge)] += 1
    for item in (item for worker in plan["pooled"]["workers"] for item in worker["items"]):
        for row in range(*item["rows"]):
            sequence, query = plan["pooled"]["queries"][row // group]
            own_row = query * group + row % group
            visits[sequence][slice(*item["kv_heads"]), own_row, slice(*item["keys"])] += 1

    for sequence, (queries, keys) in enumerate(lens):
        rows = np.arange(queries * group)
        row_queries = rows % max(queries, 1) if head_major else rows // group
        visible = visible_pairs(mask or sc.Mask(), sequence, queries, shared + keys)[0][row_queries]
        assert (visits[sequence][:, visible] == 1).all()
        assert (writes[sequence] == 1).all()


def check_for_ascend(fields, partitioner):
    head_major = fields["row_order"] == "head_major"
    check_coverage(for_ascend(fields, partitioner), mask_of(fields), head_major)


def mask_of(fields):
    """The mask that Ascend's fields describe, worked out without the library's help."""
    pairs = zip(lengths(fields, "q"), lengths(fields, "kv"), strict=True)
    back, ahead = zip(*(window(fields, q, k + fields["prefix_len"]) for q, k in pairs), strict=True)
    return sc.Mask(back, ahead, "top_left")


def test_our_largest_share_is_never_above_ascends():
    ratios = []
    for case in load_cases("planner"):
        theirs, ours = (costs_of(for_ascend(case["input"], p)) for p in ("ascend", "splitcore"))
        assert max(theirs) == case["expected"]["max_cost"]
        assert sum(ours) == sum(theirs)
        assert len(ours) <= case["input"]["cores"]
        assert max(ours) <= max(theirs)
        ratios.append(max(theirs) / max(max(ours), 1))
    assert max(ratios) == pytest.approx(1.35, abs=0.01)


def test_the_plan_that_is_shown_has_ascends_ends_and_merges():
    for case in load_cases("planner"):
        fields, expected = case["input"], case["expected"]
        plan = for_ascend(fields, "ascend")

        def place(block, fields=fields):
            unit = block["sequence"] * fields["kv_heads"] + block["kv_heads"][0]
            return [unit, block["rows"][0] // fields["tile_rows"]]

        tiles = [
            (core, [*place(item), key // fields["tile_keys"]])
            for core, worker in enumerate(plan["workers"])
            for item in worker["items"]
            for key in range(*item["keys"], fields["tile_keys"])
        ]
        ends = [[0, 0, 0], *expected["core_ends"]]
        assert all(ends[core] <= tile < ends[core + 1] for core, tile in tiles)
        assert len(tiles) == sum(len(costs) for unit in units_of(fields) for *_, costs in unit)
        merges = [[*place(merge), merge["parts"]] for merge in plan["merges"]]
        assert merges == [record[:3] for record in expected["reductions"]]


def test_ascends_plans_of_the_smaller_cases_cover_their_problems():
    orders = []
    for case in load_cases("planner"):
        fields = case["input"]
        rows = fields["batch"] * fields["kv_heads"] * fields["group_size"]
        keys = max(lengths(fields, "kv")) + fields["prefix_len"]
        if rows * (max(lengths(fields, "q")) + WIDTH) * keys < 1e6:
            check_for_ascend(fields, "ascend")
            orders.append(fields["row_order"])
    assert min(orders.count("token_major"), orders.count("head_major")) > 20


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_plans_for_an_ascend_cover_their_problems(partitioner):
    rng = np.random.default_rng(1)
    for _ in range(40):
        fields = random_fields(rng)
        check_for_ascend(fields, partitioner)


PROBLEMS = {
    "causal": {"q_lens": [300], "kv_lens": [300], "mask": sc.Mask.causal()},
    "ragged": {"q_lens": [1, 0, 150, 3], "kv_lens": [1500, 9, 90, 0], "mask": sc.Mask.causal()},
    "sinks": {"q_lens": [70, 1], "kv_lens": [900, 700], "mask": sc.Mask(300, 0, prefix=140)},
    "pooled": {"q_lens": [1, 2, 1], "kv_lens": [40, 600, 7], "shared_prefix_len": 900},
    "empty": {"q_lens": [0], "kv_lens": [5]},
}


@pytest.mark.parametrize("partitioner", PARTITIONERS)
@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_plans_for_the_cpu_and_an_h100_cover_their_problems(machine, partitioner):
    for problem, cores in itertools.product(PROBLEMS.values(), (3, 132)):
        base = sc.plan(**problem, q_heads=4, kv_heads=2, head_dim=WIDTH)
        plan = describe_on_machine(base, {"name": machine, "cores": cores}, partitioner)
        assert len(costs_of(plan)) <= cores
        assert partitioner in ("ascend", "splitcore") or not plan["merges"]
        check_coverage(plan, problem.get("mask"))


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_batch_invariant_plans_cover_their_problems(partitioner):
    problem = {"q_lens": [1, 40], "kv_lens": [5000, 40], "batch_invariant": True}
    base = sc.plan(**problem, q_heads=2, kv_heads=2, head_dim=WIDTH)
    plan = describe_on_machine(base, {"name": "cpu", "cores": 5}, partitioner)
    check_coverage(plan, None)


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_ours_for_the_cpu_is_the_plan_that_the_library_makes(problem):
    plan = sc.plan(**problem, q_heads=8, kv_heads=4, head_dim=64, workers=6)
    shown = describe_on_machine(plan, {"name": "cpu", "cores": 6}, "splitcore")
    assert shown.items() <= plan.to_dict().items()


def test_whole_heads_and_folding_deal_in_turn():
    fields = {"cores": 3, "batch": 1, "kv_heads": 2, "q_len": 80, "kv_len": 80}
    fields |= {"tile_rows": 16, "tile_keys": 16, "row_order": "token_major"}

    def blocks(partitioner):
        workers = for_ascend(fields, partitioner)["workers"]
        return [[(i["kv_heads"][0], i["rows"][0] // 16) for i in w["items"]] for w in workers]

    assert blocks("heads") == [[(head, block) for block in range(5)] for head in range(2)]
    pairs = [(0, 4), (1, 3), (2,)]
    assert blocks("folded") == [[(head, b) for head in (0, 1) for b in pair] for pair in pairs]


def test_the_h100_model_follows_the_published_peaks():
    def microseconds(**problem):
        base = sc.plan(**problem, q_heads=32, kv_heads=8, head_dim=128, dtype="bfloat16")
        return (
            max(costs_of(describe_on_machine(base, {"name": "h100", "cores": 132}, "splitcore")))
            / 1e3
        )

    operations = 4 * 128 * 32 * 32768**2
    assert 1 <= microseconds(q_lens=[32768], kv_lens=[32768]) / (operations / 989.4e6) < 1.02
    cache_bytes = 16 * 32768 * 8 * 2 * 128 * 2
    assert 1 <= microseconds(q_lens=[1] * 16, kv_lens=[32768] * 16) / (cache_bytes / 3.35e6) < 1.02
