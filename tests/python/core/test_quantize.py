"""`quantize` and `Quantized`, against the conversions of ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import splitcore as sc
from arrays import DTYPES, assert_same_bits, normal, scrambled
from reference import CODE_DTYPES, values_of

pytestmark = pytest.mark.usefixtures("isa")

BYTES = np.arange(256, dtype=np.uint8)
ROUND_TRIP_ERRORS = {
    "int8": 0.01,
    "fp8_e4m3": 0.04,
    "mxfp8": 0.04,
    "fp8_e5m2": 0.07,
    "int4": 0.15,
    "mxfp4": 0.15,
}


def assert_same_floats(got, expected):
    assert_array_equal(got, expected)
    assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("format", CODE_DTYPES)
@pytest.mark.parametrize("width", [1, 8, 64])
def test_every_code_under_every_mx_scale_decodes_as_in_ml_dtypes(format, width):
    data = BYTES.view(np.int8) if format == "int8" else BYTES
    data = np.broadcast_to(data.reshape(-1, width), (256, 256 // width, width))
    scale = np.float32(1)
    if format.startswith("mx"):
        blocks = -(-width * (2 if format == "mxfp4" else 1) // 32)
        scale = np.broadcast_to(BYTES[:, None, None], (*data.shape[:2], blocks))
    packed = sc.Quantized(data, scale, format=format)
    with np.errstate(over="ignore"):
        assert_same_floats(packed.dequantize(), values_of(packed).astype(np.float32))


@pytest.mark.parametrize(("format", "scale"), [("int4", 1), ("mxfp4", np.uint8([127]))])
def test_four_bit_codes_may_have_a_byte_each(format, scale):
    codes = BYTES[:16].view(CODE_DTYPES[format])
    packed = sc.Quantized(codes, scale, format=format)
    assert_same_floats(packed.dequantize(), codes.astype(np.float32))


@pytest.mark.parametrize("format", ["int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp4"])
def test_every_code_and_every_tie_encodes_as_in_ml_dtypes(format):
    dtype, is_integer = CODE_DTYPES[format], format.startswith("int")
    codes = BYTES[: 16 if format.endswith("4") else 256].view(dtype).astype(np.float32)
    codes = np.unique(codes[np.isfinite(codes) & (codes >= -codes[np.isfinite(codes)].max())])
    ties = (codes[1:] + codes[:-1]) / 2
    values = np.concatenate([codes, ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    # The highest code in each row makes its scale 1.
    rows = np.stack([values, np.full_like(values, codes[-1])], -1)[None, None]
    expected = (np.rint(rows) if is_integer else rows).astype(dtype).astype(np.float32)
    assert_array_equal(sc.quantize(rows, format).dequantize(), expected)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_floats_convert_as_in_ml_dtypes(dtype):
    def stored_as(dtype, values):
        values = values.reshape(1, 1, -1, 64)
        k, v = np.zeros((2, *values.shape), dtype)
        sc.write_kv(k, v, values, values, starts=[0])
        return k.ravel()

    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        wide = every.astype(np.float32)
        assert_same_floats(stored_as(np.float32, every), wide)
        ties = wide / 2 + np.roll(wide, 1) / 2
        near = [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), wide * 1.0004, wide * 9]
        values = np.concatenate([wide, *near])
        values[np.isfinite(values) & np.isinf(values.astype(dtype))] = 0  # write_kv refuses these.
        got, expected = stored_as(dtype, values), values.astype(dtype)
        assert_same_floats(got.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize(("format", "bound"), ROUND_TRIP_ERRORS.items())
def test_round_trip_error(format, bound):
    x = normal(2, 4, 300, 128)
    for block_axis in ("dim", "tokens") if format.startswith("mx") else ("dim",):
        error = sc.quantize(x, format, block_axis=block_axis).dequantize() - x
        assert np.linalg.norm(error) / np.linalg.norm(x) < bound


@pytest.mark.parametrize(
    ("layout", "options", "scale_shape"),
    [
        ("bhsd", {"per": "tensor"}, (1, 1, 1, 1)),
        ("bhsd", {"per": "head"}, (1, 40, 1, 1)),
        ("bhsd", {"per": "channel"}, (1, 40, 1, 33)),
        ("bhsd", {"per": "token"}, (2, 40, 70, 1)),
        ("bshd", {"per": "head"}, (1, 1, 70, 1)),
        ("thd", {"per": "channel"}, (1, 70, 33)),
        ("bhsd", {"format": "mxfp4"}, (2, 40, 70, 2)),
        ("bhsd", {"format": "mxfp8", "block_axis": "tokens"}, (2, 40, 3, 33)),
        ("bshd", {"format": "mxfp4", "block_axis": "tokens"}, (2, 2, 70, 33)),
        ("thd", {"format": "mxfp8", "block_axis": "tokens"}, (2, 70, 33)),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_scales_cover_their_groups(layout, options, scale_shape, dtype):
    x = normal(2, 40, 70, 33, dtype=dtype)
    x = x[0] if layout == "thd" else x
    options = {"format": "int4", "layout": layout, **options}
    packed = sc.quantize(x, **options)
    assert (packed.shape, packed.scale.shape) == (x.shape, scale_shape)
    assert_array_equal(packed.dequantize(), values_of(packed).astype(np.float32))
    wide = x.astype(np.float32)
    if packed.format == "int4":
        shared = tuple(axis for axis, size in enumerate(scale_shape) if size == 1)
        assert_array_equal(packed.scale, abs(wide).max(shared, keepdims=True) / 7)
        assert (abs(packed.dequantize() - wide) <= 0.5001 * packed.scale).all()
    else:
        assert abs(packed.dequantize() - wide).max() <= abs(wide).max() / 4
    strided = sc.quantize(scrambled(x, np.random.default_rng(4)), **options)
    assert_same_bits(strided.data, packed.data)


@pytest.mark.parametrize("format", CODE_DTYPES)
def test_zero_tiny_huge_and_non_finite_rows(format):
    x = np.float32([[0, 0], [1e-30, -1e-30], [2e38, -2e38], [np.nan, 1], [1, np.inf]])[None, None]
    values = sc.quantize(x, format).dequantize()
    np.testing.assert_allclose(values[0, 0, :3], x[0, 0, :3], rtol=0.2)
    assert np.isnan(values[0, 0, 3:]).all()


def test_wrapping_makes_no_copy():
    data, scale = np.ones((1, 1, 2, 4), np.int8), np.ones((1, 1, 2, 1), np.float32)
    packed = sc.Quantized(data, scale, format="int8", offset=2)
    data[...], scale[...] = 3, 0.5
    assert_array_equal(packed.dequantize(), 2.5)


CODES = np.zeros((1, 2, 3, 40), np.uint8)
MX_SCALE = np.zeros((1, 2, 3, 2), np.uint8)


@pytest.mark.parametrize(
    ("scale", "options", "error", "message"),
    [
        (
            normal(3),
            {},
            ValueError,
            r"scale has shape \[3\]; expected it to broadcast to \[1, 2, 3, 40",
        ),
        (1, {"offset": normal(2, 1)}, ValueError, "offset has shape"),
        (1, {"format": "fp8"}, ValueError, "format is 'fp8'"),
        (1, {"format": "int8"}, TypeError, "data has dtype uint8; expected int8"),
        (1, {"format": "int4", "width": 70}, ValueError, "data has width 70"),
        (1, {"format": "mxfp8"}, TypeError, "scale has dtype float32"),
        (MX_SCALE[..., :1], {"format": "mxfp8"}, ValueError, r"expected \[1, 2, 3, 2\]"),
        (MX_SCALE, {"format": "mxfp8", "offset": 1}, ValueError, "has an offset"),
    ],
)
def test_bad_wrapping(scale, options, error, message):
    with pytest.raises(error, match=message):
        sc.Quantized(CODES, scale, **{"format": "fp8_e4m3", **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "int8", "per": "row"}, "per is 'row'"),
        ({"format": "mxfp8", "per": "head"}, "per was given"),
        ({"format": "int8", "block_axis": "tokens"}, "block_axis was given"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        sc.quantize(normal(1, 2, 3, 4), **options)
