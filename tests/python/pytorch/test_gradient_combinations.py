"""`attention_backward` on seeded random combinations of every option, against autograd."""

import numpy as np
import pytest
import torch

import splitcore as sc
from arrays import DTYPES, normal, qkv, scrambled
from block_masks import BlockCall
from gradient_reference import assert_accurate_gradients
from random_calls import RandomCall

pytestmark = pytest.mark.usefixtures("isa")


class TrainingCall(RandomCall):
    has_caches = False
    key_limits = (5, 70, 330, 330, 1500)


class BlockTrainingCall(BlockCall):
    has_caches = False
    key_limits = TrainingCall.key_limits


@pytest.mark.parametrize(
    ("draw", "seed"),
    [(TrainingCall, seed) for seed in range(120)]
    + [(BlockTrainingCall, seed) for seed in range(70)],
)
def test_gradients_match_float64_autograd(draw, seed):
    call = draw(seed)
    q, k, v, options, rng = call.q, call.k, call.v, call.options, call.rng
    if call.chance(0.3):
        options |= {"dropout": call.pick(0.1, 0.5), "seed": seed}
    sc.set_num_threads(call.pick(1, 2, 7, 64))
    out, lse = sc.attention(q, k, v, return_lse=True, **options)
    d_out = rng.standard_normal(out.shape).astype(out.dtype)
    d_lse = rng.standard_normal(lse.shape).astype(np.float32) if call.chance(0.3) else None
    saved = [x if x is None else scrambled(x, rng) for x in (out, lse, d_out, d_lse)]
    gradients = sc.attention_backward(q, k, v, *saved, **options)
    options = call.dense_options if draw is BlockTrainingCall else options
    assert_accurate_gradients(gradients, q, k, v, d_out, d_lse, **options)


@pytest.mark.parametrize("dtype", DTYPES)
def test_keys_and_values_with_large_means_keep_the_accuracy(dtype):
    """The rounding of `out` would reach q's gradient multiplied by both means."""
    q, k, v = qkv(100, 900, width=128, heads=1)
    q, k, v, d_out = (x.astype(dtype) for x in (q / 4, k + 3, v + 3, normal(*q.shape)))
    out, lse = sc.attention(q, k, v, return_lse=True)
    assert_accurate_gradients(sc.attention_backward(q, k, v, out, lse, d_out), q, k, v, d_out)

    *tensors, gradient = (
        torch.tensor(x.astype(np.float32)).to(getattr(torch, q.dtype.name))
        for x in (q, k, v, d_out)
    )
    result = sc.attention(*(x.requires_grad_() for x in tensors))
    found = [
        x.float().numpy().astype(dtype) for x in torch.autograd.grad(result, tensors, gradient)
    ]
    assert_accurate_gradients(sc.Gradients(*found, None, None, None, None), q, k, v, d_out)


@pytest.mark.parametrize(("dtype", "size", "first_bias"), [(DTYPES[0], 5, 0), (DTYPES[2], 1, 14)])
def test_rows_with_one_dominant_key_keep_the_accuracy(dtype, size, first_bias):
    q, k, v = ((x * size).astype(dtype) for x in qkv(200, 40, width=64))
    d_out, bias = normal(*q.shape, dtype=dtype), np.float32([first_bias] + [0] * 39)
    out, lse = sc.attention(q, k, v, bias=bias, return_lse=True)
    gradients = sc.attention_backward(q, k, v, out, lse, d_out, bias=bias)
    assert_accurate_gradients(gradients, q, k, v, d_out, bias=bias)


@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 2, 8), (1, 8, 8), (20, 2, 1), (64, 64, 1)]
)
def test_short_or_narrow_bfloat16_calls_keep_the_accuracy(queries, keys, width):
    """Weights and score gradients in bfloat16 would miss the bound in 3% to 9% of these calls."""
    rng = np.random.default_rng(0)
    for _ in range(100):
        q, k, v, d_out = (
            rng.standard_normal((1, 1, tokens, width)).astype("bfloat16")
            for tokens in (queries, keys, keys, queries)
        )
        out, lse = sc.attention(q, k, v, return_lse=True)
        assert_accurate_gradients(sc.attention_backward(q, k, v, out, lse, d_out), q, k, v, d_out)
