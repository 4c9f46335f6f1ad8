"""`merge`, which joins results of attention over disjoint sets of keys."""

import numpy as np
import pytest

import splitcore as sc
from arrays import DTYPES, normal, qkv
from reference import assert_accurate

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("dtype", DTYPES)
def test_merged_parts_equal_the_whole(dtype):
    q, k, v = qkv(300, 90, 59, batch=2, dtype=dtype)
    parts = [
        sc.attention(q, k[:, :, keys], v[:, :, keys], return_lse=True)
        for keys in np.s_[:0, :1, 1:50, 50:]
    ]
    outs, lses = zip(*parts, strict=True)
    assert_accurate(sc.merge(np.stack(outs), [np.asfortranarray(x) for x in lses]), q, k, v)


def test_empty_parts_count_for_nothing_whatever_they_hold():
    junk, empty = np.full((2, 3), np.nan, np.float32), np.full(2, -np.inf, np.float32)
    out, lse = sc.merge([junk, junk], [empty, empty])
    assert (out.tolist(), lse.tolist()) == ([[0] * 3] * 2, [-np.inf] * 2)
    out, lse = sc.merge([junk, normal(2, 3)], [empty, normal(2)])
    assert (out.tolist(), lse.tolist()) == (normal(2, 3).tolist(), normal(2).tolist())


def test_far_apart_and_nan_denominators():
    outs = np.float32([[[1], [1]], [[2], [2]]])
    out, lse = sc.merge(outs, np.float32([[-1e30, np.nan], [1e30, 0]]))
    np.testing.assert_array_equal(out.ravel(), [2, np.nan])
    np.testing.assert_array_equal(lse, np.float32([1e30, np.nan]))


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs has 0 entries"),
        ([normal(2, 3)] * 2, [normal(2)], ValueError, "outs has 2 entries and lses 1"),
        ([normal(2, 3), normal(2, 4)], [normal(2)] * 2, ValueError, r"outs\[1\] has shape"),
        ([normal(2, 3)], [normal(3)], ValueError, r"lses\[0\] has shape \[3\]; expected \[2\]"),
        ([normal(2, 3)], [normal(2, dtype=np.float16)], TypeError, r"lses\[0\] has dtype float16"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        sc.merge(outs, lses)


def test_many_parts_add_no_error():
    out, lse = sc.merge(np.full((20_000, 1, 3), 0.7, "f"), np.full((20_000, 1), 0.1, "f"))
    np.testing.assert_allclose(out, 0.7, rtol=1e-7)
    np.testing.assert_allclose(lse, 0.1 + np.log(20_000), rtol=2e-7)
