"""Every partitioner's plan for every machine runs on our kernels, and gives the right result."""

import itertools

import numpy as np
import pytest

import splitcore as sc
from ascend_reference import lengths, load_cases, random_fields, units_of, window
from reference import assert_accurate
from splitcore import _native
from splitcore._ascend_fields import BATCH_FIELDS
from splitcore._fields import read_fields
from splitcore._tools.plan.machines import PARTITIONERS, MachinePlan

WIDTH = 8


def for_ascend(fields, partitioner):
    batch = read_fields({key: fields.get(key) for key in BATCH_FIELDS}, BATCH_FIELDS)
    problem = _native.ascend_problem(batch)
    plan = sc.plan(**problem | {"mask": sc.Mask(**problem["mask"])}, head_dim=WIDTH)
    return MachinePlan(plan, {"name": "ascend", **fields}, partitioner)


def costs_of(plan):
    return [worker["cost"] for worker in plan.to_dict()["workers"]]


def check_run(plan, rng, mask, kv_lens=None):
    """Runs on padded arrays, into an output of NaN so that a forgotten row shows."""
    problem = plan.to_dict()["problem"]
    q_lens, kv_lens = problem["q_lens"], kv_lens or problem["kv_lens"]
    batch, heads, shared = len(q_lens), problem["kv_heads"], problem["shared_prefix_len"]
    q = rng.standard_normal((batch, problem["q_heads"], max(q_lens), WIDTH), np.float32)
    k, v = rng.standard_normal((2, batch, heads, max(kv_lens), WIDTH), np.float32)
    options = {"kv_lens": kv_lens}
    if shared:
        options["shared_prefix"] = tuple(rng.standard_normal((2, 1, heads, shared, WIDTH), "f"))
    result = plan.on_cpu().run(q, k, v, out=np.full_like(q, np.nan), return_lse=True, **options)
    assert_accurate(result, q, k, v, q_lens=q_lens, mask=mask, **options)


def mask_of(fields):
    """From the table of sparse modes, and not from the library's translation."""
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


def test_the_plan_that_runs_has_ascends_ends_and_merges():
    for case in load_cases("planner"):
        fields, expected = case["input"], case["expected"]
        plan = for_ascend(fields, "ascend").to_dict()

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


def test_ascends_plans_of_the_smaller_cases_run():
    rng, orders = np.random.default_rng(0), []
    for case in load_cases("planner"):
        fields = case["input"]
        rows = fields["batch"] * fields["kv_heads"] * fields["group_size"]
        keys = max(lengths(fields, "kv")) + fields["prefix_len"]
        if rows * (max(lengths(fields, "q")) + WIDTH) * keys < 1e6:
            check_run(for_ascend(fields, "ascend"), rng, mask_of(fields))
            orders.append(fields["row_order"])
    assert min(orders.count("token_major"), orders.count("head_major")) > 20


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_plans_for_an_ascend_run(partitioner, isa):
    rng = np.random.default_rng(1)
    for _ in range(40):
        fields = random_fields(rng)
        check_run(for_ascend(fields, partitioner), rng, mask_of(fields))


PROBLEMS = {
    "causal": {"q_lens": [300], "kv_lens": [300], "mask": sc.Mask.causal()},
    "ragged": {"q_lens": [1, 0, 150, 3], "kv_lens": [1500, 9, 90, 0], "mask": sc.Mask.causal()},
    "sinks": {"q_lens": [70, 1], "kv_lens": [900, 700], "mask": sc.Mask(300, 0, prefix=140)},
    "pooled": {"q_lens": [1, 2, 1], "kv_lens": [40, 600, 7], "shared_prefix_len": 900},
    "empty": {"q_lens": [0], "kv_lens": [5]},
}


@pytest.mark.parametrize("partitioner", PARTITIONERS)
@pytest.mark.parametrize("machine", ["cpu", "h100"])
def test_plans_for_the_cpu_and_an_h100_run(machine, partitioner):
    rng = np.random.default_rng(2)
    for problem, cores in itertools.product(PROBLEMS.values(), (3, 132)):
        base = sc.plan(**problem, q_heads=4, kv_heads=2, head_dim=WIDTH)
        plan = MachinePlan(base, {"name": machine, "cores": cores}, partitioner)
        assert len(costs_of(plan)) <= cores
        assert partitioner in ("ascend", "splitcore") or not plan.to_dict()["merges"]
        check_run(plan, rng, problem.get("mask"))
        check_run(plan, rng, problem.get("mask"), [keys * 2 // 3 for keys in problem["kv_lens"]])


@pytest.mark.parametrize("partitioner", PARTITIONERS)
def test_batch_invariant_plans_run(partitioner):
    problem = {"q_lens": [1, 40], "kv_lens": [5000, 40], "batch_invariant": True}
    base = sc.plan(**problem, q_heads=2, kv_heads=2, head_dim=WIDTH)
    plan = MachinePlan(base, {"name": "cpu", "cores": 5}, partitioner)
    check_run(plan, np.random.default_rng(3), None)


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_ours_for_the_cpu_is_the_plan_that_the_library_makes(problem):
    plan = sc.plan(**problem, q_heads=8, kv_heads=4, head_dim=64, workers=6)
    shown = MachinePlan(plan, {"name": "cpu", "cores": 6}, "splitcore").to_dict()
    assert shown.items() <= plan.to_dict().items()


def test_whole_heads_and_folding_deal_in_turn():
    fields = {"cores": 3, "batch": 1, "kv_heads": 2, "q_len": 80, "kv_len": 80}
    fields |= {"tile_rows": 16, "tile_keys": 16, "row_order": "token_major"}

    def blocks(partitioner):
        workers = for_ascend(fields, partitioner).to_dict()["workers"]
        return [[(i["kv_heads"][0], i["rows"][0] // 16) for i in w["items"]] for w in workers]

    assert blocks("heads") == [[(head, block) for block in range(5)] for head in range(2)]
    pairs = [(0, 4), (1, 3), (2,)]
    assert blocks("folded") == [[(head, b) for head in (0, 1) for b in pair] for pair in pairs]


def test_the_h100_model_follows_the_published_peaks():
    def microseconds(**problem):
        base = sc.plan(**problem, q_heads=32, kv_heads=8, head_dim=128, dtype="bfloat16")
        return max(costs_of(MachinePlan(base, {"name": "h100", "cores": 132}, "splitcore"))) / 1e3

    operations = 4 * 128 * 32 * 32768**2
    assert 1 <= microseconds(q_lens=[32768], kv_lens=[32768]) / (operations / 989.4e6) < 1.02
    cache_bytes = 16 * 32768 * 8 * 2 * 128 * 2
    assert 1 <= microseconds(q_lens=[1] * 16, kv_lens=[32768] * 16) / (cache_bytes / 3.35e6) < 1.02
