"""Seeded properties over random combinations of every option."""

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, guarded, scrambled
from random_calls import RandomCall
from reference import assert_accurate, check

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("seed", range(500))
def test_attention_matches_float64(seed):
    call = RandomCall(seed)
    out, _ = check(call.q, call.k, call.v, **call.options)

    given = scrambled(np.full_like(out, np.nan), call.rng)
    assert sc.attention(call.q, call.k, call.v, out=given, **call.options) is given
    assert_same_bits(given, out)


@pytest.mark.parametrize("seed", range(3000, 3080))
def test_dropout_matches_float64(seed):
    call = RandomCall(seed)
    check(call.q, call.k, call.v, dropout=call.pick(0.1, 0.5), seed=seed, **call.options)


@pytest.mark.parametrize("seed", range(1000, 1250))
def test_plans_for_many_workers_and_longer_lengths_match_float64(seed):
    call = RandomCall(seed)
    longer = [length + call.pick(0, 0, 1, 77, 3000) for length in call.kv_lens]
    plan, options = call.plan(call.pick(1, 2, 3, 7, 64, 256), longer if seed % 2 else None)
    workspace = guarded(np.full(plan.workspace_bytes, 0xFF, np.uint8)) if seed % 5 == 0 else None
    result = plan.run(call.q, call.k, call.v, workspace, return_lse=True, **options)
    assert_accurate(result, call.q, call.k, call.v, **call.options)


@pytest.mark.parametrize("seed", range(2000, 2100))
def test_invariant_bits_do_not_depend_on_the_plan(seed):
    call = RandomCall(seed)
    call.options["batch_invariant"] = True
    expected = sc.attention(call.q, call.k, call.v, **call.options)
    plan, options = call.plan(call.pick(1, 5, 256), [n + call.pick(0, 5000) for n in call.kv_lens])
    assert_same_bits(plan.run(call.q, call.k, call.v, **options), expected)
