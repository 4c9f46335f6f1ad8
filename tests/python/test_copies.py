"""Plans, masks, quantised arrays and counts are ordinary values: they pickle and copy."""

import copy
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch

import splitcore as sc
from arrays import assert_same_bits, normal, qkv
from reference import CODE_DTYPES, assert_accurate
from splitcore.torch import Stats

COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}
KINDS = {"numpy": np.asarray, "torch": torch.from_numpy}
KEYS = 30_000
OPERANDS = qkv(2, KEYS, kv_heads=1, batch=2)


@pytest.fixture(params=COPIERS)
def copier(request):
    return COPIERS[request.param]


def masked_plan(kind=np.asarray, **options):
    """Its few long rows are cut between the workers, so their count decides the bits."""
    tree, keep = np.tri(2, dtype=bool)[None], normal(2, KEYS) > -1
    mask = sc.Mask(left=[20_000, 9], right=0, prefix=3, tree=kind(tree), keep=kind(keep))
    lens = {"q_lens": np.array([2, 2]), "kv_lens": [KEYS, KEYS]}
    plan = sc.plan(**lens, q_heads=2, kv_heads=1, head_dim=16, mask=mask, **options)
    return plan, mask


@pytest.mark.parametrize("kind", KINDS)
def test_a_plan_keeps_its_mask_its_workers_and_its_bits(copier, kind):
    sc.set_num_threads(3)
    plan, _ = masked_plan(KINDS[kind])
    sc.set_num_threads(1)
    copied = copier(plan)
    assert len(copied.worker_costs) == 3
    assert copied.to_dict() == plan.to_dict()
    result = copied.run(*OPERANDS, return_lse=True)
    assert_same_bits(result[0], plan.run(*OPERANDS))
    assert_accurate(result, *OPERANDS, mask=masked_plan()[1])


@pytest.mark.parametrize("device", ["cpu", torch.device("cuda:0")])
def test_a_plan_keeps_every_option(copier, device):
    kv_lens = [300, 41]
    plan = sc.plan(
        q_lens=torch.tensor([1, 5]),
        kv_lens=kv_lens,
        q_heads=4,
        kv_heads=2,
        head_dim=64,
        v_dim=32,
        dtype=torch.bfloat16,
        kv_format="int8",
        shared_prefix_len=100,
        batch_invariant=True,
        device=device,
        workers=5,
    )
    kv_lens[0] = 7
    assert copier(copier(plan)).to_dict() == plan.to_dict()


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
        (torch.arange(200_000).view(4, -1), {"pieces": 2, "axis": torch.tensor(1)}),
        (np.arange(6, dtype=np.uint8).view("u1,u2"), {"sizes": [1, 1], "workers": 2}),
        (np.ones((0, 3)), {"pieces": 2}),
    ],
)
def test_a_split_plan_keeps_its_pieces_and_workers(copier, x, cuts):
    sc.set_num_threads(3)
    plan = sc.plan_split(x.shape, x.dtype, **cuts)
    sc.set_num_threads(1)
    copied = copier(plan)
    assert repr(copied) == repr(plan)
    for got, expected in zip(copied.run(x), plan.run(x), strict=True):
        assert_same_bits(np.asarray(got), np.asarray(expected))


def test_a_mask(copier):
    mask = masked_plan()[1]
    assert_same_bits(sc.attention(*OPERANDS, mask=copier(mask)), sc.attention(*OPERANDS, mask=mask))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", CODE_DTYPES)
def test_quantised_arrays(copier, kind, format):
    quantized = sc.quantize(KINDS[kind](normal(1, 2, 5, 33)), format)
    copied = copier(quantized)
    assert repr(copied) == repr(quantized)
    assert copied.data.dtype == quantized.data.dtype
    assert_same_bits(np.asarray(copied.dequantize()), np.asarray(quantized.dequantize()))


def test_counts(copier):
    assert copier(Stats(2, {"dtype": 1})) == Stats(2, {"dtype": 1})
