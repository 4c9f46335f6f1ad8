"""Decode from integer codes rounds q and the weights to 16 bits, and must stay accurate."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import splitcore as sc
from arrays import DTYPES, assert_same_bits, qkv
from reference import reference

pytestmark = pytest.mark.usefixtures("isa")

each_format = pytest.mark.parametrize("format", ["int8", "int4", "mxfp4"])
each_16_bit_dtype = pytest.mark.parametrize("dtype", DTYPES[1:])


def assert_within_twice_plain_error(q, k, v):
    exact, plain = (reference(q, k, v, rounding=dtype)[0] for dtype in (np.float64, q.dtype))
    error = abs(sc.attention(q, k, v).astype(np.float64) - exact).max()
    assert error <= 2 * abs(plain - exact).max() + 1e-5


def with_sinks(sinks, lead, format, dtype):
    """The first keys' scores lead by `lead`, and their codes in V are zero."""
    q, k, v = qkv(1, 128, 64, heads=4, kv_heads=1, dtype=dtype)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, :sinks] = 0
    k[:, :, :sinks, 0] = lead
    v = sc.quantize(100 * (v + 1), format)
    v.data.view(np.uint8)[:, :, :sinks] = 0
    return q, k, v


@pytest.mark.parametrize("group", [1, 2, 4])
def test_equal_small_weights_beside_a_dominant_key(group):
    q, k = np.zeros((1, group, 1, 64), np.float32), np.zeros((1, 1, 128, 64), np.float32)
    q[..., 0], k[0, 0, 0, 0] = 8, 11.2
    codes = np.full(k.shape, 100, np.int8)
    codes[0, 0, 0] = 0
    out = sc.attention(q, k, sc.Quantized(codes, 1, format="int8"))
    assert_allclose(out, 100 * 127 / (127 + math.exp(11.2)), rtol=1e-4)


@each_format
@each_16_bit_dtype
@pytest.mark.parametrize("sinks", [1, 2, 20])
@pytest.mark.parametrize("lead", [5, 8, 11])
def test_small_weights_beside_attention_sinks(format, dtype, sinks, lead):
    assert_within_twice_plain_error(*with_sinks(sinks, lead, format, dtype))


@pytest.mark.parametrize("format", ["int8", "int4"])
@each_16_bit_dtype
def test_a_sink_beside_a_quiet_channel_that_has_its_own_scale(format, dtype):
    q, k, v = with_sinks(1, 12, "int8", dtype)
    v = v.dequantize()
    v[..., 3] = 0.01
    assert_within_twice_plain_error(q, k, sc.quantize(v, format, per="channel"))


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_errors_do_not_add_up_over_many_strips_with_sinks(format):
    q, k = np.zeros((1, 4, 1, 64), DTYPES[2]), np.zeros((1, 1, 8192, 64), DTYPES[2])
    v = np.full(k.shape, 100, np.float32)
    q[..., 0] = 8
    k[:, :, :4, 0] = k[:, :, ::32, 0] = 11.25
    v[:, :, 32::32] = 0
    assert_within_twice_plain_error(q, k, sc.quantize(v, format, per="tensor"))


@each_format
def test_a_row_with_sinks_leaves_the_rows_beside_it_alone(format):
    q, k, v = with_sinks(2, 11, format, DTYPES[2])
    q[:, 1:, :, 0] = 0
    beside_sinks = sc.attention(q, k, v)
    q[:, 0, :, 0] = 0
    assert_same_bits(sc.attention(q, k, v)[:, 1:], beside_sinks[:, 1:])


def test_a_float32_query_with_one_huge_channel():
    q, k, v = qkv(1, 200, 64, heads=4, kv_heads=1)
    q[:, 2, :, 7], k[..., 7] = 3000, 0
    k = sc.quantize(k, "int8")
    assert_allclose(sc.attention(q, k, v), sc.attention(q, k.dequantize(), v), atol=1e-5)


@each_format
@each_16_bit_dtype
@pytest.mark.parametrize("channels", [2, 32])
@pytest.mark.parametrize("size", [30, 300, 3000])
def test_a_querys_small_channels_beside_huge_ones(format, dtype, channels, size):
    q, k, v = qkv(1, 200, 64, heads=4, kv_heads=1, dtype=dtype)
    q[..., :channels], k[..., :channels] = size, 0
    assert_within_twice_plain_error(q, sc.quantize(k, format), v)
