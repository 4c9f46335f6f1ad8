"""The GPU's split against NumPy's."""

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, guarded, scrambled


def numbered(shape, dtype):
    size = np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    return (
        np.random.default_rng(0).integers(256, size=size, dtype=np.uint8).view(dtype).reshape(shape)
    )


def check(gpu, x, sizes, axis):
    expected = np.split(x, np.cumsum(sizes)[:-1], axis)
    out = [guarded(np.zeros(piece.shape, x.dtype)) for piece in expected]
    for got, piece in zip(gpu.wrap(sc.split)(x, sizes, axis, out), expected, strict=True):
        assert_same_bits(got, piece)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64, np.complex128])
@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        pytest.param(70, [256, 0, 128, 384], id="wide"),
        pytest.param(70, [255, 131, 384], id="wide and misaligned"),
        pytest.param(1, [20001, 3, 9000], id="one row"),
        pytest.param(7000, [1, 1, 1], id="narrow"),
        pytest.param(100, [3, 5] * 40, id="narrow in aligned rows"),
        pytest.param(9, [1, 2, 0] * 700, id="many"),
        pytest.param(3, [2, 5], id="small"),
        pytest.param(0, [2, 5], id="empty"),
    ],
)
def test_each_kernel(gpu, dtype, rows, sizes):
    check(gpu, guarded(numbered((rows, sum(sizes)), dtype)), sizes, 1)


@pytest.mark.parametrize("seed", range(60))
def test_any_strides_and_axis(gpu, seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2, 5, 16, 24], rng.integers(1, 5))
    x = scrambled(numbered(shape, rng.choice(["u1", "f2", "f4", "c16"])), rng)
    if seed % 3 == 0:
        x = x[..., : max(shape[-1] - 4, 1)]
    axis = int(rng.integers(x.ndim))
    cuts = np.sort(rng.integers(x.shape[axis] + 1, size=rng.integers(4)))
    check(gpu, x, np.diff([0, *cuts, x.shape[axis]]).tolist(), axis)


@pytest.mark.parametrize("pieces", [2, 200])
def test_a_planned_split_in_a_graph(gpu, pieces):
    plan = sc.plan_split((5, 400), np.int32, axis=1, pieces=pieces)
    x = gpu.put(np.zeros((5, 400), np.int32))
    out = gpu.put([np.zeros((5, 400 // pieces), np.int32) for _ in range(pieces)])
    _, replay = gpu.capture(lambda: plan.run(x, out))
    gpu.assign(x, values := numbered((5, 400), np.int32))
    replay()
    assert_same_bits(np.concatenate(gpu.get(out), 1), values)
