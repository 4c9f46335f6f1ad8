"""Checks that a copy of a plan or of a quantised array behaves as the original does.

A `copier` copies a value. A `kind` turns a NumPy array into an array of the library under test.
"""

import copy
import pickle

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, normal, qkv
from reference import assert_accurate

COPIERS = {
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
}
KEYS = 30_000
OPERANDS = qkv(2, KEYS, kv_heads=1, batch=2)
every_copier = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


def masked_plan(kind=np.asarray, **options):
    """A plan and its mask. Its rows are split, so the result's bits depend on the worker count."""
    tree, keep = np.tri(2, dtype=bool)[None], normal(2, KEYS) > -1
    mask = sc.Mask(left=[20_000, 9], right=0, prefix=3, tree=kind(tree), keep=kind(keep))
    lens = {"q_lens": np.array([2, 2]), "kv_lens": [KEYS, KEYS]}
    plan = sc.plan(**lens, q_heads=2, kv_heads=1, head_dim=16, mask=mask, **options)
    return plan, mask


def check_plan(copier, kind):
    sc.set_num_threads(3)
    plan, _ = masked_plan(kind)
    sc.set_num_threads(1)
    copied = copier(plan)
    assert len(copied.worker_costs) == 3
    assert copied.to_dict() == plan.to_dict()
    result = copied.run(*OPERANDS, return_lse=True)
    assert_same_bits(result[0], plan.run(*OPERANDS))
    assert_accurate(result, *OPERANDS, mask=masked_plan()[1])


def check_split_plan(copier, x, cuts):
    sc.set_num_threads(3)
    plan = sc.plan_split(x.shape, x.dtype, **cuts)
    sc.set_num_threads(1)
    copied = copier(plan)
    assert repr(copied) == repr(plan)
    for got, expected in zip(copied.run(x), plan.run(x), strict=True):
        assert_same_bits(np.asarray(got), np.asarray(expected))


def check_quantized(copier, kind, format):
    quantized = sc.quantize(kind(normal(1, 2, 5, 33)), format)
    copied = copier(quantized)
    assert repr(copied) == repr(quantized)
    assert copied.data.dtype == quantized.data.dtype
    assert_same_bits(np.asarray(copied.dequantize()), np.asarray(quantized.dequantize()))
