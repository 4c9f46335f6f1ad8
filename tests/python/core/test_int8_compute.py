"""compute="int8" is approximate, and stays within the errors that docs/api.md states."""

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, normal, qkv
from reference import cosine, reference

CAUSAL = sc.Mask.causal()


def assert_near(*arrays, least=0.9995, **options):
    out, lse = sc.attention(*arrays, compute="int8", return_lse=True, **options)
    expected, expected_lse = reference(*arrays, **options)
    assert cosine(out, expected) >= least
    np.testing.assert_allclose(lse, expected_lse, atol=0.06)


def test_sets_with_integer_products_use_them(isa):
    arrays = qkv(200, 200, 64)
    differs = (sc.attention(*arrays, compute="int8") != sc.attention(*arrays)).any()
    assert differs == (isa not in ("portable", "neon"))


@pytest.mark.parametrize("width", [1, 30, 72, 128, 500])
def test_widths(isa, width):
    assert_near(*qkv(210, 333, width), mask=CAUSAL)


def test_an_offset_shared_by_the_keys_costs_no_precision(isa):
    q, k, v = qkv(200, 300, 64)
    k[..., ::7] += 200
    assert_near(q, k, v)


def test_tokens_and_columns_of_any_size(isa):
    q, k, v = qkv(200, 300, 64)
    q[..., ::3, :] = 0
    v *= np.logspace(-20, 20, 64, dtype=np.float32)
    out = sc.attention(q * 1e15, k * 1e-15, v, compute="int8")
    expected = reference(q, k, v)[0]
    assert min(cosine(out[..., column], expected[..., column]) for column in range(64)) > 0.999


def test_the_largest_codes_do_not_overflow(isa):
    q = np.ones((1, 1, 200, 256), np.float32)
    signs = np.resize(np.float32([1, -1]), 256)[:, None]
    assert_near(q, q[:, :, :1] * signs, np.ones((1, 1, 256, 8), np.float32), scale=1 / 256)
    out = sc.attention(0 * q, q[:, :, :1] * signs, np.ones((1, 1, 256, 8), "f"), compute="int8")
    np.testing.assert_allclose(out, 1, rtol=1e-5)


def test_with_other_options(isa):
    q, k, v = qkv(150, 400, 64, heads=4, kv_heads=2, batch=2)
    extra = qkv(150, 400, 16, heads=4, kv_heads=2, batch=2)[:2]
    mask = sc.Mask(left=101, right=0, prefix=3)
    assert_near(q, k, v, mask=mask, softcap=3, sinks=np.ones(4, "f"), kv_lens=[400, 171])
    assert_near(q, k, v, qk_extra=extra, alibi_slopes=np.full(4, 0.01, "f"))


@pytest.mark.parametrize("operand", range(3))
def test_a_nan_reaches_the_rows_that_see_it_and_no_others(isa, operand):
    arrays = qkv(300, 300, 64)
    arrays[operand][0, 0, 140, 5] = np.nan
    out = sc.attention(*arrays, mask=CAUSAL, compute="int8")
    np.testing.assert_array_equal(np.isnan(out), np.isnan(sc.attention(*arrays, mask=CAUSAL)))
    assert np.isnan(out).any()


def test_decode_stays_exact(isa):
    arrays = qkv(1, 500, 64, heads=8, kv_heads=2)
    assert_same_bits(sc.attention(*arrays, compute="int8"), sc.attention(*arrays))


def test_plans_take_it_and_batch_invariance_holds(isa):
    q, k, v = qkv(700, 700, 32, batch=2)
    alone = sc.attention(q[:1], k[:1], v[:1], mask=CAUSAL, compute="int8", batch_invariant=True)
    problem = {"q_lens": [700, 90], "kv_lens": [700, 600], "q_heads": 2, "kv_heads": 2}
    plan = sc.plan(**problem, head_dim=32, mask=CAUSAL, batch_invariant=True, workers=50)
    assert_same_bits(plan.run(q, k, v, compute="int8")[:1], alone)


def hiding(hider, tokens, hidden):
    """Options under which no query sees the `hidden` keys."""
    shown = ~np.isin(np.arange(tokens), hidden)
    lower = np.tri(tokens, dtype=bool)
    return {
        "keep": {"mask": sc.Mask(keep=shown)},
        "bias": {"bias": np.where(shown, normal(tokens, tokens), -np.inf)},
        "tree": {"mask": sc.Mask(tree=(lower & shown)[None])},
        # Only the band and `keep` together hide the keys from every query.
        "band and keep": {"mask": sc.Mask(right=0, keep=shown | ~lower)},
    }[hider]


@pytest.mark.parametrize("hider", ["keep", "bias", "tree", "band and keep"])
@pytest.mark.parametrize("hidden", [range(200, 256), range(1, 256, 3)])
@pytest.mark.parametrize("operand", [1, 2])
def test_a_key_that_no_query_sees_changes_no_bit(isa, hider, hidden, operand):
    arrays, options = qkv(256, 256, 64), hiding(hider, 256, hidden)
    clean = sc.attention(*arrays, compute="int8", **options)
    assert cosine(clean, reference(*arrays, **options)[0]) >= 0.9995
    for poison in (1e4, np.nan):
        arrays[operand][:, :, hidden] = poison
        assert_same_bits(sc.attention(*arrays, compute="int8", **options), clean)


@pytest.mark.parametrize("low", [-1e4, -1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("hidden", [range(200, 256), range(40), range(1, 256, 3)])
@pytest.mark.parametrize("operand", [1, 2])
def test_keys_under_a_very_negative_bias_cost_no_precision(isa, low, hidden, operand):
    arrays, bias = qkv(256, 256, 64), np.zeros((1, 256), np.float32)
    bias[:, hidden] = low
    arrays[operand][:, :, hidden] = 1e3
    out = sc.attention(*arrays, compute="int8", bias=bias)
    assert cosine(out, reference(*arrays, bias=bias)[0]) >= 0.9995


def test_a_row_whose_keys_all_have_a_very_negative_bias_still_attends_to_them(isa):
    q, k, v = qkv(256, 256, 64)
    bias = np.zeros((256, 256), np.float32)
    bias[:, :40] = bias[:40] = np.finfo(np.float32).min
    out = sc.attention(q, k, v + 1, compute="int8", bias=bias)
    np.testing.assert_allclose(out[:, :, 0], v.mean(2) + 1, atol=0.02)


def test_hidden_keys_do_not_disturb_the_others_shared_offset(isa):
    q, k, v = qkv(200, 300, 64)
    k[:, :, ::2, ::7] += 200
    assert_near(q, k, v, mask=sc.Mask(keep=np.arange(300) % 2 == 0))


def test_large_values_do_not_overflow(isa):
    q, k, v = qkv(200, 4096, 16, heads=1)
    out = sc.attention(0 * q, k, np.full_like(v, 1e36), compute="int8")
    np.testing.assert_allclose(out, 1e36, rtol=1e-5)
