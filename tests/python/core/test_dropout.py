"""Dropout: which weights drop, and how bad arguments are refused."""

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, qkv
from dropout_reference import kept
from splitcore import _native


def kept_by_attention(queries, keys, heads=4, batch=2, **options):
    """Reads the mask from the output, which holds each weight if V is the identity."""
    q = np.zeros((batch, heads, queries, 8), np.float32)
    k = np.zeros((batch, 1, keys, 8), np.float32)
    v = np.broadcast_to(np.eye(keys, dtype=np.float32), (batch, 1, keys, keys))
    return sc.attention(q, k, v, **options) != 0


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("threads", [1, 64])
@pytest.mark.parametrize("queries", [1, 3, 70])
def test_the_mask_depends_only_on_the_seed_and_the_place(queries, threads):
    sc.set_num_threads(threads)
    seed = 2**64 - 1
    mask = kept_by_attention(queries, 700, dropout=0.3, seed=seed)
    for sequence in range(2):
        expected = kept(0.3, seed, sequence, 4, queries, 700)
        np.testing.assert_array_equal(mask[sequence], expected)
        np.testing.assert_array_equal(
            _native.kept_weights(0.3, seed, sequence, 4, queries, 700), expected
        )


def test_left_padding_does_not_move_the_mask():
    plain = kept_by_attention(5, 40, dropout=0.5, seed=1)
    padded = kept_by_attention(8, 47, dropout=0.5, seed=1, q_starts=[3, 3], kv_starts=[7, 7])
    np.testing.assert_array_equal(padded[:, :, 3:, 7:], plain)


@pytest.mark.parametrize("dropout", [0.01, 0.1, 0.5, 0.9])
def test_weights_drop_at_the_right_rate_and_independently(dropout):
    masks = np.array([[kept(dropout, seed, b, 2, 256, 512) for b in (0, 1)] for seed in (0, 1)])
    noise = (masks - (1 - dropout)) / np.sqrt(dropout * (1 - dropout))

    def assert_near_zero(terms):
        assert abs(terms.mean()) < 4.5 / np.sqrt(terms.size)

    assert_near_zero(noise)
    for axis, size in enumerate(noise.shape):
        lines = np.moveaxis(noise, axis, 0)
        for lag in (lag for lag in (1, 2, 3, 16, 128) if lag < size):
            assert_near_zero(lines[lag:] * lines[:-lag])
    assert noise.sum(-1).var() == pytest.approx(512, rel=0.15)


def test_dropout_leaves_the_lse_alone_and_plans_take_it():
    q, k, v = qkv(9, 30)
    out, lse = sc.attention(q, k, v, dropout=0.5, seed=3, return_lse=True)
    plain_out, plain_lse = sc.attention(q, k, v, dropout=0, return_lse=True)
    assert_same_bits(lse, plain_lse)
    assert not np.allclose(out, plain_out)
    plan = sc.plan(q_lens=[9], kv_lens=[30], q_heads=2, kv_heads=2, head_dim=16)
    assert_same_bits(plan.run(q, k, v, dropout=0.5, seed=3), out)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": 1, "seed": 0}, ValueError, "dropout is 1; expected at least 0 and below 1"),
        ({"dropout": -0.1, "seed": 0}, ValueError, "dropout is -0.1"),
        ({"dropout": np.nan, "seed": 0}, ValueError, "dropout is nan"),
        ({"dropout": None}, TypeError, "dropout is None"),
        ({"dropout": 0.1}, ValueError, "with no seed"),
        ({"dropout": 0.1, "seed": -1}, ValueError, "seed is -1"),
        ({"dropout": 0.1, "seed": 2**64}, ValueError, "seed is 18446744073709551616"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "seed is 1.5"),
    ],
)
def test_bad_dropout_is_refused_with_nothing_written(options, error, message):
    q, k, v = qkv(2, 3)
    out = np.full_like(q, 7)
    with pytest.raises(error, match=message):
        sc.attention(q, k, v, out=out, **options)
    assert (out == 7).all()
