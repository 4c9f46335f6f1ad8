"""`split` and `plan_split` on NumPy arrays, against `np.split`."""

import mmap
import re

import ml_dtypes
import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, guarded, scrambled
from split_checks import Exporter, assert_split, expected_pieces, random_bits

STRATEGIES = ["flat", "elements", "rows", "shuffle", "tiles", "mixed"]


def strategy_of(plan):
    return re.search(r"strategy (\w+)", repr(plan))[1]


def check_between_guards(plan, x, sizes, axis, rng):
    """Runs into outputs at odd addresses, with marked bytes around each."""
    expected = expected_pieces(x, sizes, axis)
    gaps = rng.integers(1, 80, len(sizes))
    ends = np.cumsum(gaps + [piece.nbytes for piece in expected])
    memory = guarded(np.full(ends[-1], 0xA5, np.uint8))
    wanted, out = memory.copy(), []
    for end, piece in zip(ends, expected, strict=True):
        place = slice(end - piece.nbytes, end)
        wanted[place] = np.frombuffer(piece.tobytes(), np.uint8)
        out.append(memory[place].view(x.dtype).reshape(piece.shape))
    plan.run(x, out)
    assert np.array_equal(memory, wanted), f"{plan}, strides {x.strides}"


def random_problem(strategy, rng):
    """The leading axes, the sizes, the trailing axes and the element size."""
    element = int(rng.choice([1, 2, 4, 8, rng.integers(1, 17)]))
    before = [int(rng.integers(2, 50)), *rng.integers(1, 4, rng.integers(3))]
    after = list(rng.integers(1, 4, rng.integers(3)))
    narrow = rng.integers(0, rng.choice([3, 9, 40]), rng.choice([2, 3, 7, 60, 500]))
    wide = rng.integers(256, 1500, rng.integers(2, 5)) // element + 1
    if strategy == "flat":
        return (
            (before, [0, wide[0], 0], after, element)
            if rng.random() < 0.4
            else ([], [*narrow, *wide * 20], after, element)
        )
    if strategy == "elements":
        return [2, int(rng.integers(1, 3))], rng.integers(0, 4, 3), after[:1], element
    if strategy == "shuffle":
        rows = [int(rng.integers(600, 12000)), *before[1:]]
        return rows, [1] * rng.integers(2, 5), [], int(rng.choice([1, 2, 4, 8]))
    if strategy == "tiles" and len(narrow) < 10:
        return [int(rng.integers(100, 2000)), *before[1:]], narrow, [], element
    sizes = {"rows": wide, "tiles": narrow, "mixed": rng.permutation([*narrow, *wide])}[strategy]
    return before, sizes, after, element


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_random_splits_match_numpy(isa, strategy):
    rng = np.random.default_rng(STRATEGIES.index(strategy))
    sc.set_num_threads(3)
    matched = 0
    for seed in range(60):
        before, sizes, after, element = random_problem(strategy, rng)
        x = scrambled(random_bits([*before, sum(sizes), *after], f"V{element}", seed), rng)
        axis = len(before) - x.ndim * int(rng.integers(2))
        plan = sc.plan_split(x.shape, x.dtype, sizes, axis, int(rng.choice([1, 2, 7, 64])))
        check_between_guards(plan, x, sizes, axis, rng)
        matched += strategy_of(plan) == strategy
    assert matched >= 20


@pytest.mark.parametrize(
    ("rows", "sizes", "strategy"),
    [
        (1, [17_000_001, 3, 70, 100_000], "flat"),
        (3, [5_000_001, 1_000_000], "rows"),
        (9001, [257, 1024, 700], "rows"),
        (5001, [3000, 1, 0, 5, 300, 64, 65], "mixed"),
        (40_001, [1, 2, 3, 7, 16, 33, 64, 100, 300], "tiles"),
        (4_300_001, [3, 1], "tiles"),
        (5_700_001, [1, 1, 1], "shuffle"),
        (2_200_001, [4, 4], "shuffle"),
        (70, [1, 30, 9, 200] * 1000, "tiles"),
    ],
)
def test_splits_larger_than_the_cache(isa, rows, sizes, strategy):
    x = guarded(random_bits((rows, sum(sizes)), np.uint8))
    plan = sc.plan_split(x.shape, x.dtype, sizes, 1, workers=5)
    assert strategy_of(plan) == strategy
    check_between_guards(plan, x, sizes, 1, np.random.default_rng(0))


def test_offsets_past_2_to_the_31(isa):
    # Only the pages that are touched take memory.
    memory = np.frombuffer(mmap.mmap(-1, 5 << 30, flags=mmap.MAP_PRIVATE), np.uint8)
    for sizes in ([1, 2], [300, 500], [3, 700, 2000]):
        x = memory.reshape(5, -1)[:, : sum(sizes)]
        x[...] = random_bits(x.shape, np.uint8)
        for view in (x, x[::-1]):
            assert_split(sc.split(view, sizes, 1), view, sizes, 1)
        assert_split(sc.split(x.T, [2, 3], 1), x.T, [2, 3], 1)


def test_an_output_larger_than_2_to_the_31():
    row = random_bits((1 << 16) + 5, np.uint8)
    x = np.broadcast_to(row, ((1 << 15) + 2, len(row)))
    small, large = sc.split(x, [5, -1], 1)
    assert large.nbytes > 1 << 31
    assert (small == row[:5]).all()
    assert (large[::1000] == row[5:]).all()
    assert (large[-3:] == row[5:]).all()


@pytest.mark.parametrize(
    "dtype",
    [
        *["?", "i2", ">f4", "c8", "c16", "g", "M8[ns]", "m8[s]", "S3", "U7", "u1,>f8"],
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
        ml_dtypes.int4,
    ],
)
def test_numpy_dtypes(dtype):
    x = random_bits((70, 9), dtype)
    assert_split(sc.split(x, [2, -1, 4], -1), x, [2, 3, 4], 1)
    assert_split(sc.plan_split(x.shape, dtype, pieces=2).run(x), x, [35, 35], 0)


@pytest.mark.parametrize(
    "x", [np.array([None, 1]), np.ma.array([1, 2], mask=[True, False]), [1, 2]]
)
def test_unsuitable_arrays_are_refused(x):
    with pytest.raises((TypeError, ValueError), match="expected"):
        sc.split(x, [2])


def test_other_dlpack_arrays():
    x = random_bits((6, 5), np.int16)
    assert_split(sc.split(Exporter(x.T), Exporter(np.array([1, 4]))), x.T, [1, 4], 0)
    out = np.empty_like(x)
    sc.plan_split(x.shape, "int16", [6]).run(Exporter(x), [Exporter(out)])
    assert_same_bits(out, x)


def test_many_axes_and_odd_strides():
    x = random_bits([2] * 12, np.int16).transpose(np.random.default_rng(0).permutation(12))
    for axis in (0, 5, 11):
        assert_split(sc.split(x, pieces=2, axis=axis), x, [1, 1], axis)
    field = random_bits((300, 7), "u1,f4")["f1"]
    for view in (
        field,
        np.broadcast_to(field[0], (300, 7)),
        np.broadcast_to(field[:, :1], (300, 7)),
    ):
        assert_split(sc.split(view, [3, 4], 1), view, [3, 4], 1)


def test_empty_pieces_and_arrays():
    x = np.arange(5)
    assert_split(sc.split(x, [0, 5, 0]), x, [0, 5, 0], 0)
    assert_split(sc.split(x, [5, -1]), x, [5, 0], 0)
    assert [piece.shape for piece in sc.split(np.empty(0), pieces=2)] == [(0,), (0,)]


@pytest.mark.parametrize(
    "sizes", [(1, 2), range(1, 3), np.array([1, 2], np.uint8), [np.int16(1), -1]]
)
def test_forms_of_sizes(sizes):
    assert [piece.tolist() for piece in sc.split(np.arange(3), sizes)] == [[0], [1, 2]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sizes": [-1, -1]}, ValueError, r"sizes\[0\] and sizes\[1\] are both -1"),
        ({"sizes": [6, -2]}, ValueError, r"sizes\[1\] is -2"),
        ({"sizes": [2, 3]}, ValueError, "add up to 5; expected the axis length 4"),
        ({"sizes": [5, -1]}, ValueError, "add up to 5; expected at most"),
        ({"sizes": [2**62] * 4 + [4]}, ValueError, r"add up to 2\^63 or more"),
        ({"sizes": [2**64, 2]}, ValueError, "fits in 64 bits"),
        ({"sizes": []}, ValueError, "number of sizes is 0"),
        ({"sizes": np.broadcast_to(0, 2**40)}, ValueError, "more than 1048576"),
        ({"sizes": range(2**70)}, ValueError, "more than 1048576"),
        ({"sizes": np.full((2, 2), 1)}, ValueError, r"sizes has shape \[2, 2\]"),
        ({"sizes": [2.0, 2]}, TypeError, "an entry of sizes is 2.0"),
        ({"sizes": [True, 3]}, TypeError, "an entry of sizes is True"),
        ({"sizes": 2}, TypeError, "pieces="),
        ({}, TypeError, "both missing"),
        ({"sizes": [2, 2], "pieces": 2}, TypeError, "both given"),
        ({"pieces": 3}, ValueError, "pieces is 3; expected a divisor of the axis length 4"),
        ({"pieces": 0}, ValueError, "pieces is 0"),
        ({"pieces": 2**20 + 1}, ValueError, "expected 1 to 1048576"),
        ({"pieces": 2, "axis": 2}, ValueError, "axis is 2; expected -2 to 1"),
        ({"pieces": 2, "axis": -3}, ValueError, "axis is -3"),
        ({"pieces": 4}, ValueError, "out has 2 arrays; expected one for each of 4"),
    ],
)
def test_bad_cuts_write_nothing(arguments, error, message):
    out = np.zeros((2, 2, 3))
    with pytest.raises(error, match=message):
        sc.split(np.ones((4, 3)), out=list(out), **arguments)
    assert not out.any()


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        (lambda x, first: np.zeros((3, 2)), ValueError, r"has shape \[3, 2\]; expected \[2, 3\]"),
        (lambda x, first: np.zeros((2, 3), "i8"), TypeError, "has dtype int64; expected float64"),
        (lambda x, first: np.zeros((2, 3), ">f8"), TypeError, "has dtype >f8"),
        (lambda x, first: np.zeros((3, 2)).T, ValueError, ".* expected a contiguous array"),
        (lambda x, first: np.frombuffer(bytes(48)).reshape(2, 3), ValueError, "is read-only"),
        (lambda x, first: x[1:3], ValueError, "overlaps x"),
        (lambda x, first: first.base[:2], ValueError, r"overlaps out\[0\]"),
    ],
)
def test_bad_outputs_write_nothing(second, error, message):
    x, first = np.ones((4, 3)), np.zeros((3, 3))[1:]
    with pytest.raises(error, match=r"out\[1\] " + message):
        sc.split(x, pieces=2, out=[first, second(x, first)])
    assert x.all()
    assert not first.any()


def test_one_overlap_among_many_scattered_outputs():
    memory = np.zeros((3000, 2), np.int16)
    order = np.random.default_rng(0).permutation(len(memory))
    x, out = random_bits(memory.size, np.int16), [memory[row] for row in order]
    with pytest.raises(ValueError, match=r"out\[2999\] overlaps out\[7\]"):
        sc.split(x, pieces=3000, out=[*out[:-1], out[7]])
    assert not memory.any()
    assert_split(sc.split(x, pieces=3000, out=out), x, [2] * 3000, 0)


def test_an_output_may_lie_in_a_gap_of_the_input():
    memory = np.arange(16).reshape(2, 8)
    sc.split(memory[:, :2], [2], out=[memory[0, 4:].reshape(2, 2)])
    assert memory[0].tolist() == [0, 1, 2, 3, 0, 1, 8, 9]


def test_plans():
    plan = sc.plan_split((4096, 6144), "bfloat16", [4096, 1024, -1], -1, workers=4)
    assert repr(plan) == (
        "<SplitPlan: bfloat16 [4096, 6144] of 2-byte elements, axis 1 into 3; "
        "4096 x 12288 bytes, strategy rows, 4 x 1 workers>"
    )
    assert "1 x 1 workers" in repr(sc.plan_split((64, 64), "f4", pieces=2, axis=1, workers=8))
    assert "2 x 4 workers" in repr(sc.plan_split((2, 1 << 20), "f4", pieces=2, axis=1, workers=8))
    with pytest.raises(ValueError, match=r"x has shape \[4\]; the plan expected \[4096, 6144\]"):
        plan.run(np.ones(4))
    with pytest.raises(TypeError, match="x has dtype int32; the plan expected float32"):
        sc.plan_split([4], "float32", [4]).run(np.ones(4, np.int32))
    with pytest.raises(ValueError, match="workers is 4097"):
        sc.plan_split([4], "float32", [4], workers=4097)
    with pytest.raises(ValueError, match=r"at most 2\^56 bytes"):
        sc.plan_split([2**40, 2**40], "float32", pieces=2)
