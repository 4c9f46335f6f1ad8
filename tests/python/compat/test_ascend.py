"""Ascend's split operators and its two planners."""

import ml_dtypes
import numpy as np
import pytest

import ascend_reference
from ascend_reference import INF, load_cases, random_fields
from splitcore.compat import ascend

PLAN = {"cores": 4, "batch": 2, "kv_heads": 2, "q_len": 100, "kv_len": 1000}
SPLIT = {"shape": [64, 96], "element_bytes": 2, "axis": 1, "cores": 8}


def test_plans_match_the_cases():
    cases = load_cases("planner")
    assert len(cases) == 300
    for case in cases:
        assert ascend.plan(**case["input"]) == case["expected"], case["input"]


def test_the_reference_matches_the_cases():
    for case in load_cases("planner")[::5]:
        assert ascend_reference.plan(case["input"]) == case["expected"], case["input"]


def test_random_plans_match_the_reference():
    rng = np.random.default_rng(0)
    for _ in range(1500):
        fields = random_fields(rng)
        assert ascend.plan(**fields) == ascend_reference.plan(fields), fields


@pytest.mark.parametrize(
    "change",
    [{"q_len": 0}, {"kv_len": 0}, {"has_mask": True, "pre_tokens": -(2**63), "next_tokens": 2**62}],
)
def test_no_tiles_give_one_core_that_ends_after_the_last_unit(change):
    assert ascend.plan(**PLAN | change) == {
        "used_cores": 1,
        "max_cost": 0,
        "core_ends": [[4, 0, 0]],
        "first_part_index": [0],
        "reductions": [],
        "max_parts": 0,
        "reducer_ends": [],
    }


def test_lengths_and_flags_may_be_numpy_values():
    totals = {"kv_lens": np.array([400, 1400], np.int32), "kv_cumulative": np.True_}
    plain = ascend.plan(**PLAN, kv_lens=[400, 1000])
    assert ascend.plan(**PLAN | {"cores": np.int64(4)}, **totals) == plain


def test_huge_problems_are_planned_without_visiting_their_tiles():
    # 2^31 tiles, and as many slices in the one merge.
    sizes = {"q_len": INF, "kv_len": INF, "tile_rows": INF, "tile_keys": 1, "reduce_rows": 1}
    plan = ascend.plan(cores=4096, batch=1, kv_heads=1, **sizes | {"kv_len": 2**30})
    assert plan["max_cost"] == 2**18 * (6 * 2**27 + 10)
    assert plan["reductions"] == [[0, 0, 4096, INF, 1]]
    assert len(plan["reducer_ends"]) == 8192
    assert plan["reducer_ends"][-1] == [0, INF - 1]
    # The planner has 4000 core counts to choose from.
    plan = ascend.plan(cores=4096, batch=128, kv_heads=64, q_len=1, kv_len=512)
    assert (plan["used_cores"], plan["max_cost"]) == (4096, 2 * 86)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cores": 0}, "cores is 0; expected 1 to 4096"),
        ({"cores": 2**40}, "cores is"),
        ({"tile_rows": 0}, "tile_rows is 0"),
        ({"tile_keys": 0}, "tile_keys is 0"),
        ({"reduce_rows": 0}, "reduce_rows is 0"),
        ({"reducers_per_core": 0}, "reducers_per_core is 0"),
        ({"kv_heads": 0}, "kv_heads is 0"),
        ({"group_size": 2**62}, "group_size is"),
        ({"batch": 2**40}, "batch is"),
        ({"q_len": -1}, "q_len is -1"),
        ({"q_len": None}, "q_len and q_lens are both missing"),
        ({"prefix_len": -1}, "prefix_len is -1"),
        ({"prefix_len": INF}, "kv_len is 1000; expected 0 to 0"),
        ({"kv_lens": [5, -2]}, r"kv_lens\[1\] is -2"),
        ({"kv_lens": [-2]}, r"kv_lens\[0\] is -2"),
        ({"q_lens": [9, 4], "q_cumulative": True}, r"q_lens\[1\] is 4 after 9; expected running"),
        ({"q_lens": [1, -(2**63)], "q_cumulative": True}, r"q_lens\[1\] is -"),
        ({"q_lens": [1, 2, 3]}, "q_lens has 3 entries; expected one for each of 2"),
        ({"sparse_mode": 5}, "sparse_mode is 5; expected 0 to 4, or 9"),
        ({"sparse_mode": 8}, "sparse_mode is 8"),
        ({"row_order": "tokens"}, "row_order is 'tokens'"),
        ({"q_len": INF, "group_size": 2**19, "tile_rows": 1}, "more than 4194304 of Ascend's row"),
        ({"q_len": INF, "kv_len": INF, "tile_rows": INF, "tile_keys": 1}, r"over 2\^60"),
        ({"kv_len": 2**64}, "fits in 64 bits"),
    ],
)
def test_plan_refuses_bad_values(change, message):
    with pytest.raises(ValueError, match=message):
        ascend.plan(**PLAN | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tile_row": 16}, "unknown key 'tile_row'; expected tile_rows"),
        ({"cores": None}, "cores is missing"),
        ({"cores": 2.5}, "cores is 2.5; expected an integer"),
        ({"has_mask": "false"}, "has_mask is 'false'; expected true or false"),
    ],
)
def test_plan_refuses_bad_names_and_types(change, message):
    with pytest.raises(TypeError, match=message):
        ascend.plan(**PLAN | change)


def test_split_plans_match_the_cases():
    cases = load_cases("split")
    assert len(cases) == 150
    for case in cases:
        if case["expected"]["strategy"] == "rejected":
            with pytest.raises(ValueError, match="expected"):
                ascend.split_plan(**case["input"])
        else:
            assert ascend.split_plan(**case["input"]) == case["expected"], case["input"]


def test_split_plans_leave_out_the_faults_of_the_original():
    def plan(**change):
        return ascend.split_plan(**SPLIT | change)

    assert plan(shape=[0, 96], sizes=[48, 48]) == {"strategy": "empty", "used_cores": 0}
    # The buffer holds 100 elements, but a tile only 96 of them.
    tiles = plan(shape=[1, 400], pieces=2, buffer_bytes=400)["column_tiles"]
    assert tiles == {"size": 96, "count": 3, "last": 8}
    shared = plan(shape=[1, 70 * 2000 + 1], sizes=[2000] * 69 + [2001], cores=210)
    assert (shared["strategy"], len(shared["column_ends"])) == ("threads_shared", 210)
    wide = plan(shape=[0, 2**54], sizes=[1, 2, -1], cores=4)
    assert wide["column_ends"] == [1, 3, 2**54]


def test_a_huge_split_is_planned():
    plan = ascend.split_plan(**SPLIT | {"shape": [2**27, 2**27], "sizes": [1, -1], "cores": 4096})
    assert plan["row_bands"]["count"] * plan["column_bands"]["count"] == plan["used_cores"] > 36


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pieces": 2, "cores": 0}, "cores is 0"),
        ({"pieces": 2, "element_bytes": 3}, "element_bytes is 3"),
        ({"pieces": 2, "buffer_bytes": 0}, "buffer_bytes is 0"),
        ({"pieces": 2, "buffer_bytes": 600}, "buffer_bytes is 600, which gives no tile"),
        ({"pieces": 1, "buffer_bytes": 3}, "gives no tile"),
        ({"pieces": 2**40}, "pieces is"),
        ({"shape": [4, 0], "sizes": []}, "the number of sizes is 0"),
        ({"sizes": [2**62] * 4 + [96]}, r"sizes add up to 2\^63 or more"),
        ({"shape": [2**40, 2**40], "pieces": 2}, r"at most 2\^56 bytes"),
        ({"shape": [-1, 4], "pieces": 2}, "no negative size"),
        ({"sizes": range(2**40)}, "sizes has more than"),
    ],
)
def test_split_plan_refuses_bad_values(change, message):
    with pytest.raises(ValueError, match=message):
        ascend.split_plan(**SPLIT | change)


def assert_same_pieces(pieces, expected):
    assert [(p.shape, p.dtype, p.tobytes()) for p in pieces] == [
        (p.shape, p.dtype, p.tobytes()) for p in expected
    ]


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, np.float64])
def test_split_operators_copy(dtype):
    x = np.arange(120).astype(dtype).reshape(10, 4, 3).T
    expected = np.split(x, [2, 2, 7], axis=-1)
    assert_same_pieces(ascend.split_v(x, [2, 0, -7, 3], -1, 4), expected)
    assert_same_pieces(ascend.split_v(x, np.array([2, 0, 5, 3]), np.int32(2)), expected)
    assert_same_pieces(ascend.split(1, x, 2), np.split(x, 2, axis=1))
    (whole,) = ascend.split(99, x, 1)
    assert_same_pieces([whole], [x])
    assert not np.shares_memory(whole, x)


@pytest.mark.parametrize("x", [np.array(7), np.int64(7)])
def test_a_scalar_has_one_element(x):
    assert [piece.tolist() for piece in ascend.split_v(x, [0, -1], 0)] == [[], [7]]
    assert [piece.tolist() for piece in ascend.split(0, x, 1)] == [[7]]
    assert ascend.split_plan(shape=[], element_bytes=4, sizes=[1], cores=8)["piece"] == 0


def test_split_operators_take_tensors():
    torch = pytest.importorskip("torch")
    x = torch.arange(12).reshape(2, 6)
    pieces = ascend.split_v(x, torch.tensor([1, -2]), torch.tensor(1), 2)
    assert all(map(torch.equal, pieces, x.split([1, 5], 1)))
    assert torch.equal(ascend.split(0, torch.tensor(3), 1)[0], torch.tensor([3]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ascend.split_v(x, [2, 4], 1, 3), "num_split is 3; expected 2"),
        (lambda x: ascend.split_v(x, [-1, -2], 1), "at most one"),
        (lambda x: ascend.split_v(x, [7, -1], 1), "sizes add up to 7"),
        (lambda x: ascend.split_v(x, [2, 3], 1), "sizes add up to 5"),
        (lambda x: ascend.split_v(x, [6], 2), "axis is 2"),
        (lambda x: ascend.split(1, x, 4), "a divisor of the axis length 6"),
        (lambda x: ascend.split(1, x, 0), "pieces is 0"),
    ],
)
def test_split_operators_refuse(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.zeros((2, 6)))
