"""The CPU's decode applies scales to the queries, weights or sums, and not to every code."""

import numpy as np
import pytest

import splitcore as sc
from arrays import DTYPES, assert_same_bits, column, qkv
from reference import CODE_DTYPES, check, reference

pytestmark = pytest.mark.usefixtures("isa")


def cache(keys, width=64, format="int8", dtype=np.float32, batch=1):
    """q, k and v, where each head of k and v has channels of very different sizes."""
    q, k, v = qkv(2, keys, width, heads=6, kv_heads=3, batch=batch, dtype=dtype)
    sizes = np.random.default_rng(0).uniform(0.1, 3, (3, 1, width)).astype(dtype)
    return q, *(sc.quantize(x * sizes, format, per="channel") for x in (k, v))


def with_parts(x, data, scale):
    return sc.Quantized(data, scale, format=x.format)


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [6, 44, 128])
def test_formats_and_widths(format, dtype, width):
    check(*cache(700, width, format, dtype), mask=sc.Mask.causal())


def test_a_row_of_several_segments():
    sc.set_num_threads(1)
    check(*cache(40_000, 32))


@pytest.mark.parametrize("paged", [False, True])
def test_each_sequence_or_page_may_have_its_own_scales(paged):
    q, k, v = cache(40, batch=4)
    factors = np.float32([1, 0.5, 2, 0.25]).reshape(4, 1, 1, 1)
    k, v = (with_parts(x, x.data, x.scale * factors) for x in (k, v))
    if paged:
        check(q[:1], k, v, page_table=np.array([[2, 0, 3, 1]]), kv_lens=[150])
    else:
        check(q, k, v)


def test_a_shared_prefix_has_its_own_scales():
    q, k, v = cache(100, batch=2)
    prefix = tuple(with_parts(x, x.data[:1], x.scale / 2) for x in (k, v))
    for batch_invariant in (False, True):
        check(q, k, v, shared_prefix=prefix, batch_invariant=batch_invariant)


def test_invariant_bits_do_not_depend_on_whether_each_page_repeats_the_scales():
    q, k, v = cache(64)
    pools = (
        with_parts(x, x.data[0].reshape(3, 4, 16, 64).swapaxes(0, 1), x.scale.repeat(4, 0))
        for x in (k, v)
    )
    paging = {"page_table": np.arange(4)[None], "kv_lens": [64]}
    paged = sc.attention(q, *pools, batch_invariant=True, **paging)
    assert_same_bits(paged, sc.attention(q, k, v, batch_invariant=True))


def test_a_nan_scale_reaches_only_its_channel_of_the_rows_that_see_a_key():
    q, k, v = cache(100)
    mask = sc.Mask(keep=np.array([[True], [False]]))
    expected = sc.attention(q, k, v, mask=mask)
    v.scale[0, 1, 0, 5] = expected[0, 2:4, 0, 5] = np.nan
    np.testing.assert_array_equal(sc.attention(q, k, v, mask=mask), expected)


def test_large_scales_do_not_overflow_on_the_way():
    q, k, v = cache(700)
    v = with_parts(v, np.full_like(v.data, 100), np.full_like(v.scale, 3e36))
    np.testing.assert_allclose(sc.attention(q / 100, k, v), 3e38, rtol=1e-4)


def test_a_large_scale_of_k_overflows_only_if_the_score_does():
    q, k, v = cache(8)
    k.scale[..., 1], k.data[..., 1] = 1e36, np.arange(8) == 3
    out = sc.attention(np.full_like(q, 1e3), k, v, scale=1e-3)
    np.testing.assert_allclose(out[0, ::2, 0], v.dequantize()[0, :, 3], rtol=1e-6)


def test_a_float32_output_keeps_float32_accuracy():
    q, k, v = cache(300)
    np.testing.assert_allclose(sc.attention(q, k, v), reference(q, k, v)[0], atol=1e-5)


def test_the_strides_of_the_scales_change_no_bit():
    q, k, v = cache(100)
    views = [with_parts(x, x.data, np.broadcast_to(x.scale, x.data.shape)) for x in (k, v)]
    copies = [with_parts(x, x.data, x.scale.copy()) for x in views]
    assert_same_bits(sc.attention(q, *views), sc.attention(q, *copies))


def test_a_hidden_nan_leaves_a_huge_value_with_a_small_weight_finite():
    codes = np.ones((1, 1, 3, 16), CODE_DTYPES["fp8_e4m3"])
    codes[0, 0, 1] = 448
    v = sc.Quantized(codes, 1e36, format="fp8_e4m3")
    arguments = {"q": column(1), "k": column(0, -10, 0), "mask": sc.Mask(keep=np.arange(3) < 2)}
    clean = sc.attention(v=v, **arguments)
    codes[0, 0, 2] = np.nan
    assert np.isfinite(clean).all()
    assert_same_bits(sc.attention(v=v, **arguments), clean)
