"""Lengths, starts, slots and page tables given as arrays, which Python must not loop over."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import splitcore as sc
from arrays import normal


def server_step(batch, integers):
    """Returns a function that makes every call of a decode step, and returns their results."""
    lens, table = integers([1] * batch), integers([[page] for page in range(batch)])
    starts, slots = integers([0] * batch), integers(list(range(batch)))
    x, (k_pool, v_pool) = normal(batch, 1, 4), np.zeros((2, batch, 1, 1, 4), np.float32)
    paged = {"page_table": table, "layout": "thd"}

    def step():
        sc.write_kv(k_pool, v_pool, -x, -x, starts, lens, **paged)
        sc.write_kv(k_pool, v_pool, x, x, slots=slots, layout="thd")
        plan = sc.plan(q_lens=lens, kv_lens=lens, q_heads=1, kv_heads=1, head_dim=4)
        planned = plan.run(x, k_pool, v_pool, q_lens=lens, kv_lens=lens, **paged)
        return x, planned, sc.attention(x, k_pool, v_pool, q_lens=lens, kv_lens=lens, **paged)

    return step


def lines_run(function):
    events, before = [], sys.gettrace()

    def trace(frame, event, argument):
        events.append(event)
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return events.count("line")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_more_sequences_run_no_more_python(library, dtype):
    module = pytest.importorskip(library)
    counts = []
    for batch in (2, 200):
        step = server_step(batch, lambda x: module.asarray(x, dtype=getattr(module, dtype)))
        values, planned, unplanned = step()
        assert_array_equal(planned, values)  # Each query sees one key.
        assert_array_equal(unplanned, values)
        counts.append(lines_run(step))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(
    ("lens", "error", "message"),
    [
        (np.array([1.0, 1.0]), TypeError, "an entry of kv_lens is 1.0; expected an integer"),
        (np.array([True, True]), TypeError, "an entry of kv_lens is True"),
        (np.ma.array([1, 1], mask=[False, True]), TypeError, "an entry of kv_lens is None"),
        (np.array([[1, 1], [1, 1]]), TypeError, r"an entry of kv_lens is \[1, 1\]"),
        (np.array(1), TypeError, "kv_lens is 1; expected one integer for each sequence"),
        (np.array([1, 2**63], np.uint64), ValueError, "expected an integer that fits in 64 bits"),
    ],
)
def test_other_arrays_are_checked_entry_by_entry(lens, error, message):
    x = normal(2, 1, 1, 4)
    with pytest.raises(error, match=message):
        sc.attention(x, x, x, kv_lens=lens)


@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("array", [np.array, np.matrix, np.ma.array])
def test_a_column_counts_as_a_vector(array):
    x = normal(2, 1, 3, 4)
    expected = sc.attention(x, x, x, kv_lens=[1, 2])
    assert_array_equal(sc.attention(x, x, x, kv_lens=array([[1], [2]])), expected)


def test_slots_may_be_a_list_of_arrays():
    k = np.arange(4, dtype=np.float32).reshape(2, 1, 2, 1)
    k_pool, v_pool = np.zeros((2, 1, 1, 4, 1), np.float32)
    sc.write_kv(k_pool, v_pool, k, k, slots=[np.array([3, 1]), np.array([0, 2])])
    assert k_pool.ravel().tolist() == [2, 1, 3, 0]
