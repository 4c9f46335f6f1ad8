"""Plans, masks and quantised arrays can be pickled and copied."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, normal
from copy_checks import (
    OPERANDS,
    check_plan,
    check_quantized,
    check_split_plan,
    every_copier,
    masked_plan,
)
from reference import CODE_DTYPES


@every_copier
def test_a_plan_keeps_its_mask_its_workers_and_its_bits(copier):
    check_plan(copier, np.asarray)


def test_only_a_shallow_copy_of_a_plan_shares_its_masks_arrays():
    plan, mask = masked_plan()
    before = plan.run(*OPERANDS)
    shallow, (deep, deep_mask) = copy.copy(plan), copy.deepcopy((plan, mask))
    mask.keep[...] = False
    assert not shallow.run(*OPERANDS).any()
    assert_same_bits(deep.run(*OPERANDS), before)
    deep_mask.keep[...] = False
    assert not deep.run(*OPERANDS).any()


def test_plans_run_in_another_process():
    sc.set_num_threads(3)
    plan, (q, k, v) = masked_plan()[0], OPERANDS
    cuts = sc.plan_split(k.shape, k.dtype, [5, -1], axis=2)
    code = """
import pickle, sys, splitcore
splitcore.set_num_threads(1)
plan, cuts, q, k, v = pickle.load(sys.stdin.buffer)
pickle.dump((plan.run(q, k, v), repr(cuts), cuts.run(k)[0]), sys.stdout.buffer)
"""
    sent = pickle.dumps((plan, cuts, q, k, v))
    reply = subprocess.run(
        [sys.executable, "-c", code], input=sent, capture_output=True, check=True
    )
    out, description, piece = pickle.loads(reply.stdout)
    assert_same_bits(out, plan.run(q, k, v))
    assert description == repr(cuts)
    assert_same_bits(piece, k[:, :, :5])


@pytest.mark.parametrize(
    ("x", "cuts"),
    [
        (normal(600, 600, dtype=ml_dtypes.bfloat16), {"sizes": np.array([100, 0, -1]), "axis": -1}),
        (np.arange(6, dtype=np.uint8).view("u1,u2"), {"sizes": [1, 1], "workers": 2}),
        (np.ones((0, 3)), {"pieces": 2}),
    ],
)
@every_copier
def test_a_split_plan_keeps_its_pieces_and_workers(copier, x, cuts):
    check_split_plan(copier, x, cuts)


@every_copier
def test_a_mask(copier):
    mask = masked_plan()[1]
    assert_same_bits(sc.attention(*OPERANDS, mask=copier(mask)), sc.attention(*OPERANDS, mask=mask))


@pytest.mark.parametrize("format", CODE_DTYPES)
@every_copier
def test_quantised_arrays(copier, format):
    check_quantized(copier, np.asarray, format)
