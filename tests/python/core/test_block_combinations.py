"""Seeded random block masks, with every other option, against the same masks given densely."""

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, guarded
from block_masks import BlockCall
from reference import assert_accurate

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("seed", range(200))
def test_attention_matches_the_dense_mask(seed):
    call = BlockCall(seed)
    if call.chance(0.2):
        call.options |= {"dropout": 0.3, "seed": seed}
    sc.set_num_threads(call.pick(1, 2, 7))
    result = sc.attention(call.q, call.k, call.v, return_lse=True, **call.options)
    assert_accurate(result, call.q, call.k, call.v, **call.dense_options)


def longer_lengths(call):
    """Lengths to plan for that are at least the call's, and that its blocks still cover."""
    most = call.mask_shape[3] - call.shared_keys
    return [int(call.rng.integers(length, most + 1)) for length in call.kv_lens]


@pytest.mark.parametrize("seed", range(1000, 1100))
def test_plans_match_the_dense_mask(seed):
    call = BlockCall(seed)
    plan, options = call.plan(call.pick(1, 3, 64, 256), longer_lengths(call) if seed % 2 else None)
    workspace = guarded(np.full(plan.workspace_bytes, 0xFF, np.uint8))
    result = plan.run(call.q, call.k, call.v, workspace, return_lse=True, **options)
    assert_accurate(result, call.q, call.k, call.v, **call.dense_options)


@pytest.mark.parametrize("seed", range(2000, 2060))
def test_invariant_bits_do_not_depend_on_the_plan(seed):
    call = BlockCall(seed)
    call.options["batch_invariant"] = True
    expected = sc.attention(call.q, call.k, call.v, **call.options)
    plan, options = call.plan(call.pick(1, 5, 256), longer_lengths(call))
    assert_same_bits(plan.run(call.q, call.k, call.v, **options), expected)
