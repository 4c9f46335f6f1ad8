"""Prefill row blocks that hold several KV heads, each with at most one panel of rows.

A small problem gets such blocks only if it has one worker, so these tests use one thread.
"""

import ml_dtypes
import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, guarded, normal, qkv
from reference import check

KV_HEADS, KEYS, WIDTH = 5, 150, 64
CAUSAL = sc.Mask.causal()

pytestmark = pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])


@pytest.fixture(autouse=True)
def _one_thread():
    sc.set_num_threads(1)


@pytest.fixture
def rows(isa):
    """Rows for each KV head: too many for the decode kernels, and few enough for one panel."""
    return 10 if isa.startswith(("neon", "portable")) else 20


def operands(rows, dtype, keys=KEYS):
    return qkv(rows // 2, keys, WIDTH, heads=2 * KV_HEADS, kv_heads=KV_HEADS, dtype=dtype)


def plan_for(q, workers=1, keys=KEYS, **fields):
    batch, heads, queries, width = q.shape
    lens = {"q_lens": [queries] * batch, "kv_lens": [keys] * batch}
    shape = {"q_heads": heads, "kv_heads": KV_HEADS, "head_dim": width, "dtype": q.dtype}
    return sc.plan(**lens, **shape, workers=workers, **fields)


def most_heads(schedule):
    """The most KV heads in a row block of one pass of a plan's description."""
    items = (item for worker in schedule["workers"] for item in worker["items"])
    return max(len(range(*item["kv_heads"])) for item in items)


def interleaved(x):
    """The same values, with each token's heads side by side in guarded memory."""
    return guarded(x.swapaxes(1, 2)).swapaxes(1, 2)


def paged(k, v, slots):
    """Pools of shuffled pages whose spare slots hold NaN, and the options that address them."""
    pages = KEYS // slots + 1
    table = np.random.default_rng(slots).permutation(pages)
    pools = []
    for x in (k, v):
        padded = np.full((KV_HEADS, pages * slots, WIDTH), np.nan, x.dtype)
        padded[:, :KEYS] = x[0]
        in_order = padded.reshape(KV_HEADS, pages, slots, WIDTH).swapaxes(0, 1)
        pools.append(guarded(in_order[np.argsort(table)]))
    return pools, {"page_table": table[None], "kv_lens": [KEYS]}


def test_strides_and_pages(rows, dtype):
    q, k, v = operands(rows, dtype)
    assert most_heads(plan_for(q).to_dict()) == KV_HEADS
    out, _ = check(q, k, v, mask=CAUSAL)
    assert_same_bits(sc.attention(q, interleaved(k), interleaved(v), mask=CAUSAL), out)

    pools, paging = paged(k, v, 16)
    out, _ = check(q, *pools, mask=CAUSAL, **paging)
    assert_same_bits(sc.attention(q, *map(interleaved, pools), mask=CAUSAL, **paging), out)


@pytest.mark.parametrize("arrange", [np.copy, interleaved])
def test_the_repair_of_one_head_changes_no_bit_of_other_rows(rows, dtype, arrange):
    q, k, v = (arrange(x) for x in operands(rows, dtype))
    expected = sc.attention(q, k, v, mask=CAUSAL)
    v[0, 1, -1, 5] = expected[0, 2:4, -1, 5] = np.nan  # Only the last query sees this key.
    v[0, 3] = ml_dtypes.finfo(dtype).max  # This head's sums overflow.
    out = sc.attention(q, k, v, mask=CAUSAL)
    np.testing.assert_allclose(out[0, 6:8].astype(float), float(v[0, 3, 0, 0]), rtol=1e-5)
    out[0, 6:8] = expected[0, 6:8]
    np.testing.assert_array_equal(out.astype(float), expected.astype(float))


def test_both_passes_of_a_shared_prefix(rows, dtype):
    """In the cascade pass, the queries of two sequences together fill the panel."""
    prefix = [interleaved(normal(1, KV_HEADS, 70, WIDTH, dtype=dtype, seed=s)) for s in (4, 5)]
    for queries in (rows // 2, rows):
        q, k, v = qkv(queries, KEYS, WIDTH, heads=KV_HEADS, batch=2, dtype=dtype)
        description = plan_for(q, shared_prefix_len=70).to_dict()
        assert most_heads(description if queries == rows else description["pooled"]) > 1
        check(q, k, v, shared_prefix=prefix, mask=CAUSAL)


def test_an_invariant_plan_keeps_one_head_in_a_block(rows, dtype):
    """Its workspace holds every fixed part of a split block, for all of the block's heads."""
    q, _, _ = operands(rows, dtype)
    assert most_heads(plan_for(q, batch_invariant=True).to_dict()) == 1


def test_invariant_bits_do_not_depend_on_the_pages(rows, dtype):
    q, k, v = operands(rows, dtype)
    expected = sc.attention(q, k, v, batch_invariant=True)
    for slots in (1, 16, 100):
        pools, paging = paged(k, v, slots)
        assert_same_bits(sc.attention(q, *pools, batch_invariant=True, **paging), expected)
