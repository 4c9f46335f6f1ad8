"""Rows with so many keys that the CPU sums them in segments and parts."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import splitcore as sc
from arrays import assert_same_bits, normal, qkv
from reference import check

pytestmark = pytest.mark.usefixtures("isa")


def repeated(row, tokens):
    return np.broadcast_to(row, (1, 1, tokens, row.shape[-1]))


@pytest.mark.parametrize(("queries", "keys"), [(1, 2**24), (16, 2**21)])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_equal_weights_add_up_within_the_bound(queries, keys, batch_invariant):
    sc.set_num_threads(1)
    q, value = np.zeros((1, 1, queries, 8), np.float32), np.linspace(0.1, 1.3, 8, dtype=np.float32)
    k, v = repeated(q[0, 0, 0], keys), repeated(value, keys)
    out, lse = sc.attention(q, k, v, return_lse=True, batch_invariant=batch_invariant)
    assert_allclose(out, repeated(value, queries), atol=1e-5, rtol=0)
    assert_allclose(lse, math.log(keys), atol=1e-5, rtol=0)


def test_one_dominant_key_does_not_swallow_many_small_weights():
    sc.set_num_threads(1)
    keys = 2**22
    k = np.full((1, 1, keys, 1), -21, np.float32)
    v = np.zeros_like(k)
    k[0, 0, 0], v[0, 0, 0] = 0, 1
    out = sc.attention(np.ones((1, 1, 1, 1), np.float32), k, v)
    assert_allclose(out, 1 / (1 + (keys - 1) * math.exp(-21)), atol=3e-5, rtol=0)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("threads", [1, 2])
def test_segments_take_masks_sinks_and_poison_as_short_rows_do(queries, threads):
    sc.set_num_threads(threads)
    q, k, v = qkv(queries, 70_000, 9, heads=2, kv_heads=1)
    keep = np.ones(70_000, bool)
    keep[100:67_000:2] = keep[30_000:66_000] = False  # At least one segment sees nothing.
    v[0, 0, [100, 40_000], 3] = np.nan
    v[0, 0, -1, 4] = np.inf
    check(q, k, v, mask=sc.Mask(right=0, keep=keep), sinks=np.float32([0, 9]))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("queries", [1, 20])
def test_the_largest_float_survives_segments_parts_and_a_shared_prefix(threads, queries):
    sc.set_num_threads(threads)
    largest = np.finfo(np.float32).max
    q, k, _ = qkv(queries, 40_000, 8, heads=1, batch=2)
    v = np.full_like(k, largest)
    out = sc.attention(q, k, v, shared_prefix=(k[:1], v[:1]))
    assert_allclose(out, largest, rtol=1e-5)


def test_a_large_value_changes_no_bit_of_the_rows_that_do_not_see_it():
    q, k, v = qkv(20, 60, heads=1)
    v *= np.float32(1e-33)
    clean = sc.attention(0 * q, k, v, mask=sc.Mask.causal())
    v[0, 0, -2:] = 3e38
    out = sc.attention(0 * q, k, v, mask=sc.Mask.causal())
    assert_same_bits(out[:, :, :-2], clean[:, :, :-2])
    assert_allclose(out[0, 0, -1], 1e37, rtol=1e-6)


@pytest.mark.parametrize("keys", [700, 3000, 1_200_000])
@pytest.mark.parametrize("group", [1, 20])
def test_invariant_bits_are_the_same_whoever_merges_the_parts(keys, group):
    q, k, v = qkv(1, keys, 8, heads=group, kv_heads=1)
    options = {"sinks": normal(group), "return_lse": True}
    problem = {"q_lens": [1], "q_heads": group, "kv_heads": 1, "head_dim": 8}
    results = [
        sc.plan(**problem, kv_lens=[planned], workers=workers, batch_invariant=True).run(
            q, k, v, kv_lens=[keys], **options
        )
        for planned in (keys, 3 * keys)
        for workers in (1, 5)
    ]
    for out, lse in results[1:]:
        assert_same_bits(out, results[0][0])
        assert_same_bits(lse, results[0][1])
