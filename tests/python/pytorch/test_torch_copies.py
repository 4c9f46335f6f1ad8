"""Pickling and copying plans and quantised arrays that hold PyTorch's values, and `Stats`."""

import pytest
import torch

import splitcore as sc
from copy_checks import (
    check_plan,
    check_quantized,
    check_split_plan,
    every_copier,
)
from reference import CODE_DTYPES
from splitcore.torch import Stats

pytestmark = every_copier


def test_a_plan_keeps_its_mask_its_workers_and_its_bits(copier):
    check_plan(copier, torch.from_numpy)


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


def test_a_split_plan_keeps_its_pieces_and_workers(copier):
    x = torch.arange(200_000).view(4, -1)
    check_split_plan(copier, x, {"pieces": 2, "axis": torch.tensor(1)})


@pytest.mark.parametrize("format", CODE_DTYPES)
def test_quantised_arrays(copier, format):
    check_quantized(copier, torch.from_numpy, format)


def test_counts(copier):
    assert copier(Stats(2, {"dtype": 1})) == Stats(2, {"dtype": 1})
