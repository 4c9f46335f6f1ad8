"""`plan` and `Plan.run`: balance, results, descriptions and errors."""

import json

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, qkv
from reference import assert_accurate, reference

SMALL = {"q_lens": [4, 4], "kv_lens": [8, 8], "q_heads": 8, "kv_heads": 2, "head_dim": 16}
RAGGED = [128, 16384, 256, 8192, 512, 4096, 1024, 2048, 177, 12000, 333, 6000, 700, 3000]


@pytest.mark.parametrize("workers", [2, 7, 64, 256])
@pytest.mark.parametrize(
    "problem",
    [
        {"q_lens": [16384], "kv_lens": [16384], "kv_heads": 1, "mask": sc.Mask.causal()},
        {"q_lens": [1] * 56, "kv_lens": RAGGED * 4, "kv_heads": 8},
        {"q_lens": [1, 2000] * 7, "kv_lens": RAGGED, "kv_heads": 2, "mask": sc.Mask.causal()},
        {"q_lens": RAGGED, "kv_lens": RAGGED, "kv_heads": 2, "mask": sc.Mask.causal()},
        {"q_lens": [2048], "kv_lens": [2048], "kv_heads": 8, "mask": sc.Mask.causal()},
        {"q_lens": [1], "kv_lens": [2**20], "kv_heads": 1},
    ],
    ids=["triangle", "ragged", "mixed", "ragged prefill", "prefill", "one long row"],
)
def test_every_worker_is_kept_busy(problem, workers):
    costs = sc.plan(
        **problem, q_heads=4 * problem["kv_heads"], head_dim=128, workers=workers
    ).worker_costs
    assert len(costs) >= 0.97 * workers
    assert max(costs) <= 1.03 * sum(costs) / workers


def test_a_small_problem_uses_one_worker():
    plan = sc.plan(q_lens=[1], kv_lens=[20], q_heads=2, kv_heads=2, head_dim=64, workers=64)
    assert len(plan.worker_costs) == 1


def test_hidden_tiles_cost_nothing():
    def cost(mask):
        problem = {**SMALL, "q_lens": [8192], "kv_lens": [8192], "head_dim": 128}
        return sum(sc.plan(**problem, mask=mask, workers=1).worker_costs)

    assert cost(sc.Mask.causal()) / cost(None) == pytest.approx(1 / 2, rel=0.05)
    assert cost(sc.Mask.window(511)) / cost(None) == pytest.approx(1 / 16, rel=0.1)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("queries", "keys"), [(1, 60000), (200, 2500)])
def test_plans_for_1_to_256_workers_are_right(queries, keys):
    arrays = qkv(queries, keys, 64, heads=4, kv_heads=1)
    mask = sc.Mask.causal()
    expected_out, expected_lse = reference(*arrays, mask=mask)
    problem = {"q_lens": [queries], "kv_lens": [keys], "q_heads": 4, "kv_heads": 1, "head_dim": 64}
    for workers in range(1, 257):
        plan = sc.plan(**problem, mask=mask, workers=workers)
        out, lse = plan.run(*arrays, return_lse=True)
        np.testing.assert_allclose(out, expected_out, atol=2e-6, rtol=0)
        np.testing.assert_allclose(lse, expected_lse, atol=1e-5, rtol=0)
    assert sum(merge["parts"] for merge in plan.to_dict()["merges"]) > 60


def test_a_plans_bits_do_not_depend_on_the_threads_that_run_it():
    arrays = qkv(3, 9000, 32)
    plan = sc.plan(q_lens=[3], kv_lens=[9000], q_heads=2, kv_heads=2, head_dim=32, workers=9)
    expected = plan.run(*arrays)
    for threads in (1, 2, 5, 16):
        sc.set_num_threads(threads)
        assert_same_bits(plan.run(*arrays), expected)


def test_a_shared_prefix_is_read_once_for_all_decoding_requests():
    q, k, v = qkv(1, 10, 32, heads=4, batch=40)
    prefix = qkv(1, 3000, 32, heads=4)[1:]
    problem = {"q_lens": [1] * 40, "kv_lens": [10] * 40, "q_heads": 4, "kv_heads": 4}
    plan = sc.plan(**problem, head_dim=32, shared_prefix_len=3000, workers=13)
    description = plan.to_dict()

    def keys_read(part):
        items = [item for worker in part["workers"] for item in worker["items"]]
        return sum(np.ptp(item["keys"]) * np.ptp(item["kv_heads"]) for item in items)

    assert (keys_read(description["pooled"]), keys_read(description)) == (4 * 3000, 4 * 40 * 10)
    assert description["pooled"]["merges"]
    result = plan.run(q, k, v, shared_prefix=prefix, return_lse=True)
    assert_accurate(result, q, k, v, shared_prefix=prefix)


@pytest.mark.parametrize("width", [1, 64, 128, 576, 1024])
@pytest.mark.parametrize("queries", [1, 10**5])
def test_scratch_is_under_4_mib_a_worker_at_any_length(width, queries):
    problem = {"q_lens": [queries], "q_heads": 16, "kv_heads": 1, "head_dim": width, "workers": 8}
    for keys in (10**5, 2**31 - 1):
        assert sc.plan(**problem, kv_lens=[keys]).workspace_bytes <= 8 * (4 << 20)


def test_description():
    plan = sc.plan(**SMALL, dtype="bfloat16", mask=sc.Mask.window([3, 5]), workers=1)
    description = json.loads(json.dumps(plan.to_dict()))
    assert description["version"] == 1
    assert description["problem"] == {
        **SMALL,
        "v_dim": 16,
        "dtype": "bfloat16",
        "kv_format": None,
        "shared_prefix_len": 0,
        "batch_invariant": False,
        "mask": {"left": [3, 5], "right": 0, "offset": 0, "prefix": 0, "align": "bottom_right"},
    }
    assert description["workers"][0]["items"][0]["keys"] == [1, 8]
    assert [worker["cost"] for worker in description["workers"]] == plan.worker_costs
    assert "2 sequences, 8/2 heads" in repr(plan)
    with pytest.raises(AttributeError):
        plan.workspace_bytes = 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"workers": 0}, "workers is 0"),
        ({"workers": 4097}, "workers is 4097; expected 1 to 4096"),
        ({"kv_lens": [8]}, "kv_lens has 1 entries"),
        ({"kv_lens": [8, 2**31]}, r"kv_lens\[1\] is 2147483648"),
        ({"head_dim": 1025}, "head_dim is 1025"),
        ({"kv_heads": 3}, "multiple of the 3 KV heads"),
        ({"kv_format": "int3"}, "kv_format is 'int3'"),
        ({"shared_prefix_len": -1}, "shared_prefix_len is -1"),
        ({"device": "cuda:x"}, "device is 'cuda:x'"),
        ({"q_lens": [2**31 - 1] * 2, "q_heads": 2**20}, "row blocks"),
    ],
)
def test_bad_problems(changes, message):
    with pytest.raises(ValueError, match=message):
        sc.plan(**{**SMALL, **changes})


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ({"heads": 16}, {}, ValueError, "query heads is 16; the plan expected 8"),
        ({"kv_heads": 4}, {}, ValueError, "KV heads is 4; the plan expected 2"),
        ({"batch": 3}, {}, ValueError, "batch size is 3; the plan expected 2"),
        ({"width": 32}, {}, ValueError, "dot product is 32; the plan expected 16"),
        ({"dtype": np.float16}, {}, TypeError, "dtype is float16; the plan expected float32"),
        ({"keys": 7}, {}, ValueError, r"kv_lens\[0\] is 8; expected 0 to 7"),
        ({"queries": 3}, {}, ValueError, r"q_lens\[0\] is 4; expected 0 to 3"),
        ({"keys": 9}, {"kv_lens": [9, 8]}, ValueError, "the plan expected at most 8"),
        ({}, {"q_lens": [4, 3]}, ValueError, "q_lens differs"),
        ({}, {"shared_prefix": qkv(1, 5)[1:]}, ValueError, "shared prefix is 5"),
        ({}, {"mask": sc.Mask()}, TypeError, "unexpected keyword argument 'mask'"),
        ({}, {"workspace": np.zeros(10, np.uint8)}, ValueError, "workspace has 10 bytes"),
        ({}, {"workspace": np.zeros(10**7, np.int16)}, TypeError, "workspace is not plain bytes"),
    ],
)
def test_a_plan_run_on_other_shapes(shape, options, error, message):
    arrays = qkv(**{"queries": 4, "keys": 8, "heads": 8, "kv_heads": 2, "batch": 2, **shape})
    with pytest.raises(error, match=message):
        sc.plan(**SMALL).run(*arrays, **options)
