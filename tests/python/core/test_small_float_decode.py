"""The CPU's decode from 8-bit and 4-bit floats: table look-ups, and MX blocks along the tokens.

The look-ups need a width that is a multiple of 64, and for K also bfloat16 queries.
"""

import ml_dtypes
import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, guarded, normal, qkv
from reference import reference, values_of

pytestmark = pytest.mark.usefixtures("isa")

BFLOAT16 = ml_dtypes.bfloat16
MX_FORMATS = ["mxfp8", "mxfp4"]
MX_KINDS = [(format, axis) for format in MX_FORMATS for axis in ("dim", "tokens")]
KINDS = [("fp8_e4m3", "dim"), ("fp8_e5m2", "dim"), *MX_KINDS]
SCALE_OF_ONE, HUGE_SCALE, NAN_SCALE = 127, 254, 255  # Codes of MX scales.


def quantized(x, format, axis="tokens"):
    """`x` in this format, with scales that differ between neighbouring blocks on both axes."""
    tokens, columns = np.indices(x.shape[2:])
    sizes = 0.5 ** ((tokens // 32 + columns // 32 + columns % 2) % 3)
    return sc.quantize((x * sizes).astype(np.float32), format, block_axis=axis)


def decode_call(format, axis="tokens", rows=2, keys=100, width=64, dtype=BFLOAT16):
    q, k, v = qkv(1, keys, width, heads=rows, kv_heads=1, dtype=dtype)
    return q, quantized(k, format, axis), quantized(v, format, axis)


def remade(x, change):
    """`x` with `change` applied to its codes and to its scales."""
    return sc.Quantized(change(x.data), change(x.scale), format=x.format, block_axis=x.block_axis)


def attend(q, k, v, **options):
    return sc.attention(q, k, v, out_dtype=np.float32, **options)


def check_closely(q, k, v, **options):
    """Expects the accuracy of float32, because these formats' kernels round nothing."""
    expected, _ = reference(q, k, v, **options)
    np.testing.assert_allclose(attend(q, k, v, **options), expected, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize(("format", "axis"), KINDS)
def test_every_code_is_read_exactly_at_every_column(format, axis):
    """Each head has one key, so its output is V, and with a one-hot query its lse is a code."""
    width, heads = 64, 16 if format == "mxfp4" else 256
    codes = ((np.arange(heads)[:, None] + np.arange(width)) % heads).astype(np.uint8)
    data = codes[:, ::2] | codes[:, 1::2] << 4 if format == "mxfp4" else codes
    blocks = width if axis == "tokens" else width // 32
    scale = np.full((1, heads, 1, blocks), SCALE_OF_ONE, np.uint8)
    if format not in MX_FORMATS:
        scale = np.ones((1, 1, 1, 1), np.float32)
    x = sc.Quantized(data[None, :, None], scale, format=format, block_axis=axis)
    zeros = np.zeros((1, heads, 1, width), BFLOAT16)
    np.testing.assert_array_equal(attend(zeros, zeros, x), values_of(x))

    # A query's zero times a code that is not finite would spoil the other columns' scores.
    if format != "mxfp4":
        x.data[~np.isfinite(values_of(x))] = 0
    for one_hot in np.eye(width, dtype=BFLOAT16).reshape(-1, 4, width):
        q = np.broadcast_to(one_hot, (1, heads, 4, width))
        _, lse = attend(q, x, zeros, scale=1, return_lse=True)
        np.testing.assert_array_equal(lse, values_of(x)[:, :, 0] @ one_hot.astype(float).T)


@pytest.mark.parametrize(("format", "axis"), KINDS)
def test_rows_widths_and_query_dtypes(format, axis):
    for rows, width in [(1, 576), (2, 192), (3, 128), (7, 72), (12, 64), (16, 64)]:
        check_closely(*decode_call(format, axis, rows, 70, width))
    for dtype in (np.float16, np.float32):
        check_closely(*decode_call(format, axis, 5, 70, dtype=dtype))


@pytest.mark.parametrize("format", MX_FORMATS)
def test_token_blocks_restart_in_each_page(format):
    q = normal(1, 4, 1, 64, dtype=BFLOAT16)
    for slots in (1, 16, 17, 48, 128):
        pages = 150 // slots + 1
        k, v = (quantized(normal(pages, 2, slots, 64, seed=s), format) for s in (1, 2))
        paging = {"page_table": np.arange(pages)[None, ::-1], "kv_lens": [150]}
        check_closely(q, remade(k, guarded), remade(v, guarded), **paging)


@pytest.mark.parametrize(("format", "axis"), MX_KINDS)
def test_with_other_options(format, axis):
    q, k, v = decode_call(format, axis, rows=6)
    q_extra, k_extra, _ = decode_call(format, axis, rows=6, width=128)
    for options in (
        {"kv_starts": [13], "kv_lens": [70]},  # The keys begin and end inside blocks.
        {"mask": sc.Mask(left=50, prefix=5)},
        {"shared_prefix": decode_call(format, axis, keys=45)[1:]},
        {"qk_extra": (q_extra, k_extra)},
        {"dropout": 0.3, "seed": 1, "sinks": normal(6)},
    ):
        check_closely(q, k, v, **options)


@pytest.mark.parametrize(("format", "axis"), MX_KINDS)
@pytest.mark.parametrize("rows", [1, 6])
def test_neither_hidden_codes_and_scales_nor_strides_change_a_bit(format, axis, rows):
    q, k, v = decode_call(format, axis, rows)
    mask = sc.Mask(keep=(np.arange(100) < 30) | (np.arange(100) >= 70))
    clean = attend(q, k, v, mask=mask)
    for scale in (0, HUGE_SCALE, NAN_SCALE):
        for x in (k, v):
            x.data.view(np.uint8)[:, :, 30:70] = 0x7F  # A NaN, or the largest 4-bit code.
            x.scale.view(np.uint8)[:, :, 1 if axis == "tokens" else slice(30, 70)] = scale
        assert_same_bits(attend(q, k, v, mask=mask), clean)
        strided = (remade(x, lambda part: part.repeat(2, -1)[..., ::2]) for x in (k, v))
        assert_same_bits(attend(q, *strided, mask=mask), clean)


@pytest.mark.parametrize(("format", "axis"), KINDS)
@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_extreme_queries_and_keys_with_moderate_scores(format, axis, size):
    q, k, v = qkv(1, 70, 64, kv_heads=1)
    k, v = quantized(k / size, format, axis), quantized(v, format, axis)
    check_closely((q * size).astype(BFLOAT16), k, v)


@pytest.mark.parametrize("format", MX_FORMATS)
def test_a_huge_scale_of_a_zero_column_of_k_does_not_overflow(format):
    q, k, v = decode_call(format)
    q[..., :2] = 1000
    k.data.view(np.uint8)[..., : 1 if format == "mxfp4" else 2] = 0
    k.scale.view(np.uint8)[:, :, 1, :2] = HUGE_SCALE
    check_closely(q, k, v)


@pytest.mark.parametrize(("format", "axis"), MX_KINDS)
def test_large_values_do_not_overflow_on_the_way(format, axis):
    q, k, _ = decode_call(format, axis)
    v = sc.quantize(np.full((1, 1, 100, 64), 2.0**127, np.float32), format, block_axis=axis)
    np.testing.assert_allclose(attend(q, k, v), 2.0**127, rtol=1e-5)


@pytest.mark.parametrize("format", MX_FORMATS)
def test_a_visible_nan_scale_of_v_shows_even_where_its_codes_are_zero(format):
    """`quantize` gives zeros to a 4-bit block that holds a NaN, because it has no code for one."""
    q, k, v = decode_call(format)
    v.data.view(np.uint8)[:, :, 32:64] = 0
    v.scale.view(np.uint8)[:, :, 1, 3] = NAN_SCALE
    np.testing.assert_array_equal(np.isnan(attend(q, k, v))[0, :, 0], [np.arange(64) == 3] * 2)


@pytest.mark.parametrize("format", MX_FORMATS)
def test_scales_that_are_broadcast_over_the_token_blocks_change_no_bit(format):
    q, k, v = decode_call(format)
    scale = np.broadcast_to(v.scale[:, :, :1], v.scale.shape)
    view = sc.Quantized(v.data, scale, format=format, block_axis="tokens")
    assert_same_bits(attend(q, k, view), attend(q, k, remade(view, np.copy)))


@pytest.mark.parametrize(("format", "axis"), MX_KINDS)
def test_tiny_queries_do_not_make_large_finite_scores_overflow(format, axis):
    q, k, v = qkv(1, 70, 64, kv_heads=1)
    k, v = quantized(k * 1e37, format, axis), quantized(v, format, axis)
    check_closely((q * 1e-20).astype(BFLOAT16), k, v, scale=1000)
