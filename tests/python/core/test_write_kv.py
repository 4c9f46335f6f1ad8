"""`write_kv`, which stores new tokens in a cache."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import splitcore as sc
from arrays import assert_same_bits, normal
from reference import CODE_DTYPES

pytestmark = pytest.mark.usefixtures("isa")

STARTS, LENS = [3, 0, 9], [6, 0, 2]
TABLE = np.array([[-1, 7, 2, -1], [-1] * 4, [-1, -1, -1, 4]])  # Pages of 3.


def contents(cache):
    return cache.dequantize() if isinstance(cache, sc.Quantized) else cache.astype(np.float32)


@pytest.mark.parametrize("format", [None, *CODE_DTYPES])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("layout", ["bhsd", "bshd", "thd"])
@pytest.mark.parametrize("by_slots", [False, True])
def test_new_tokens_land_in_their_slots_and_nowhere_else(format, paged, layout, by_slots):
    def stored(x, layout):
        x = x if layout == "bhsd" else x.swapaxes(1, 2).copy()
        return sc.quantize(x, format, layout=layout) if format else x.astype(ml_dtypes.bfloat16)

    caches, news, expected, slots = [], [], [], np.full((3, 6), -1, np.int32)
    for width in (45, 16):
        old = normal(*((8, 2, 3) if paged else (3, 2, 12)), width)
        new = normal(3, 2, 6, width, seed=1)
        caches.append(stored(old, layout))
        for sequence, (start, length) in enumerate(zip(STARTS, LENS, strict=True)):
            for token, at in enumerate(range(start, start + length)):
                outer, slot = (TABLE[sequence, at // 3], at % 3) if paged else (sequence, at)
                old[outer, :, slot] = new[sequence, :, token]
                slots[sequence, token] = outer * old.shape[2] + slot
        expected.append(stored(old, layout))
        new = new if layout == "bhsd" else new.swapaxes(1, 2)
        news.append(
            np.concatenate([x[:n] for x, n in zip(new, LENS, strict=True)])
            if layout == "thd"
            else new
        )

    if by_slots:
        places = {"slots": slots[slots >= 0] if layout == "thd" else slots}
    else:
        places = {"starts": STARTS, "lens": LENS, "page_table": TABLE if paged else None}
    sc.write_kv(*caches, *news, layout=layout, **places)
    for cache, wanted in zip(caches, expected, strict=True):
        assert_same_bits(contents(cache), contents(wanted))


SLOTS = np.array([[6, 7, 0], [1, -5, 2]])


@pytest.mark.parametrize(
    "places",
    [
        {"slots": SLOTS.tolist()},
        {"slots": SLOTS.ravel().tolist()},
        {"slots": np.asfortranarray(SLOTS, np.int32)},
        {"slots": SLOTS.repeat(2)[::2]},
        {"slots": [[6, 7, 0, 99], [1, -1, 2, 6]], "lens": [3, 3]},
    ],
)
def test_slots_come_in_any_form_and_skipped_tokens_are_not_read(places):
    caches = np.zeros((2, 2, 4, 1, 1), np.float16)
    new = np.float32([[1, 2, 3, 1e9], [4, 1e9, 5, 1e9]])[:, : 4 if "lens" in places else 3]
    sc.write_kv(*caches, new[..., None, None], -new[..., None, None], layout="bshd", **places)
    expected = np.array([3, 4, 5, 0, 0, 0, 1, 2])
    assert_array_equal(caches.reshape(2, 8), [expected, -expected])


def test_starts_or_slots_are_needed():
    with pytest.raises(TypeError, match="starts is missing; expected starts or slots"):
        sc.write_kv(POOL.copy(), POOL.copy(), NEW, NEW)


def int8_cache(scale, offset=None):
    return sc.Quantized(np.zeros((1, 2, 4, 3), np.int8), scale, format="int8", offset=offset)


def test_fixed_scales_are_kept_and_values_saturate():
    k, v = int8_cache(np.float32([0.5, 1, 2])), int8_cache(0.25, offset=100)
    new = np.float32([[3, 1e30, -1e3], [0, 30, 4]]).reshape(1, 2, 1, 3)
    sc.write_kv(k, v, new, new, starts=[2])
    assert_array_equal(k.dequantize()[0, :, 2], [[3, 127, -256], [0, 30, 4]])
    assert_array_equal(v.dequantize()[0, :, 2], [[3, 56.75, -7], [0, 30, 4]])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_token_offsets_are_chosen_too(dtype):
    k, v = (int8_cache(*np.zeros((2, 1, 2, 4, 1), dtype)) for _ in range(2))
    new = abs(normal(1, 2, 4, 3))
    new[0, 0, 0], new[0, 0, 1] = 0, 5
    sc.write_kv(k, v, new, -new, starts=[0])
    bound = new.max(-1, keepdims=True) / (500 if dtype == np.float32 else 150)
    assert (abs(k.dequantize() - new) <= bound).all()
    assert (abs(v.dequantize() + new) <= bound).all()


def test_a_latent_cache_is_written_once():
    cache, new = np.zeros((1, 1, 4, 24), np.float32), normal(1, 1, 2, 24)
    sc.write_kv(cache, cache[..., :16], new, new[..., :16], starts=[1])
    assert_array_equal(cache[:, :, 1:3], new)
    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        sc.write_kv(cache, cache[..., :16], new, new[..., 8:], starts=[1])


def test_a_quantised_latent_cache_must_share_its_scales():
    cache, new = sc.quantize(np.zeros((1, 1, 2, 24), np.float32), "int8"), normal(1, 1, 2, 24)
    shared, own = (
        sc.Quantized(cache.data[..., :16], scale, format="int8")
        for scale in (cache.scale, cache.scale.copy())
    )
    with pytest.raises(ValueError, match="v_cache overlaps k_cache"):
        sc.write_kv(cache, own, new, new[..., :16], starts=[0])
    sc.write_kv(cache, shared, new, new[..., :16], starts=[0])
    np.testing.assert_allclose(shared.dequantize(), new[..., :16], atol=0.02)


@pytest.mark.parametrize(("size", "shift"), [(2e-3, 0), (1, 10)])
def test_float16_scales_and_offsets_suit_e5m2(size, shift):
    k, v = (
        sc.Quantized(np.zeros((1, 1, 50, 64), np.uint8), scale, format="fp8_e5m2", offset=offset)
        for scale, offset in np.zeros((2, 2, 1, 1, 50, 1), np.float16)
    )
    new = normal(1, 1, 50, 64) * size + shift
    sc.write_kv(k, v, new, new, starts=[0])
    assert np.linalg.norm(k.dequantize() - new) < 0.07 * np.linalg.norm(new)


NEW = normal(2, 2, 3, 8)
POOL = normal(2, 2, 4, 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"starts": [0, 2]}, "sequence 1 would grow to 5 tokens"),
        ({"starts": [0, -1]}, r"starts\[1\] is -1"),
        ({"starts": [0]}, "starts has 1 entries"),
        ({"lens": [3, 4]}, r"lens\[1\] is 4; expected 0 to 3"),
        ({"page_table": [[0], [2]]}, r"page_table\[1, 0\] is 2"),
        ({"page_table": [[1], [1]]}, "two new tokens to slot 1 of page 1"),
        ({"v": NEW[..., :7]}, "v has 2 heads of width 7"),
        ({"v": NEW[:, :, :2]}, "v has batch size 2 and 2 tokens"),
        ({"v_cache": np.broadcast_to(POOL, POOL.shape)}, "v_cache is read-only"),
        ({"v_cache": POOL, "v": POOL[:, :, :3]}, "v_cache overlaps v"),
        ({"v_cache": sc.quantize(POOL, "mxfp8", block_axis="tokens")}, "blocks along the tokens"),
        ({"v_cache": sc.quantize(POOL, "int8", "head"), "v": NEW * np.nan}, "v holds NaN"),
        ({"v_cache": sc.quantize(0 * POOL, "int8", "head")}, "v_cache has a fixed scale of 0"),
        (
            {"v_cache": sc.Quantized(POOL.astype(np.int8), normal(2, 1, 4, 1), format="int8")},
            "scales that change with the token but are shared",
        ),
        ({"layout": "thd"}, "k has shape"),
        ({"slots": SLOTS}, "starts is given with slots"),
        ({"starts": None, "slots": SLOTS, "page_table": [[0], [1]]}, "page_table is given with"),
        ({"starts": None, "slots": SLOTS + 1}, "slots has 8 for token 1; expected less than the c"),
        ({"starts": None, "slots": [0, 1, 2, 3, 4, 2**62]}, "for token 5; expected less than"),
        (
            {"starts": None, "slots": [4, 5, 6, -1, -1, 5]},
            "slots sends two new tokens to slot 1 of",
        ),
        ({"starts": None, "slots": SLOTS.T}, r"slots has shape \[3, 2\]; expected \[2, 3\] or"),
        ({"starts": None, "slots": [[0, 1, 2], [3]]}, "slots has rows of different lengths"),
        ({"starts": None, "slots": SLOTS, "lens": [3, 4]}, r"lens\[1\] is 4"),
    ],
)
def test_a_refused_write_leaves_the_cache_untouched(changes, message):
    call = {"k_cache": sc.quantize(POOL, "int8"), "v_cache": POOL.copy(), "k": NEW, "v": NEW}
    call = {**call, "starts": [0, 1], **changes}
    before = [contents(call[name]) for name in ("k_cache", "v_cache")]
    with pytest.raises(ValueError, match=message):
        sc.write_kv(**call)
    assert_array_equal([contents(call[name]) for name in ("k_cache", "v_cache")], before)


def cache_of(dtype, format):
    """A cache of floats in `dtype`, or of codes with a scale in `dtype` for each token."""
    if format is None:
        return np.ones((2, 2, 600, 8), dtype)
    codes = sc.quantize(np.ones((2, 2, 600, 8), np.float32), format).data
    return sc.Quantized(codes, np.ones((2, 2, 600, 1), dtype), format=format)


@pytest.mark.parametrize(
    ("dtype", "format", "source", "fits", "overflows"),
    [
        (np.float16, None, np.float32, 65519, 65520),
        (np.float16, None, ml_dtypes.bfloat16, 65280, 1e5),
        (ml_dtypes.bfloat16, None, np.float32, 3.396e38, 3.397e38),
        (np.float16, "int8", np.float32, 8e6, 9e6),
        (np.float16, "int4", np.float32, 4.5e5, 4.6e5),
        (np.float16, "fp8_e4m3", np.float32, 2.8e7, 3e7),
        (ml_dtypes.bfloat16, "int8", np.float32, 3.3e38, 3.4e38),
    ],
)
def test_a_finite_value_never_becomes_infinite(dtype, format, source, fits, overflows):
    caches = cache_of(dtype, format), cache_of(dtype, format)
    k, v = np.zeros((2, 2, 2, 600, 8), source)
    v[1, 1, 598, 7] = -overflows
    before = [contents(cache) for cache in caches]
    with pytest.raises(ValueError, match="v holds a finite value that would be infinite in v_c"):
        sc.write_kv(*caches, k, v, starts=[0, 0])
    assert_array_equal([contents(cache) for cache in caches], before)

    v[1, 1, 597, 7] = fits
    v[0, 0, 0, 0] = np.inf  # A value that is already infinite is allowed.
    sc.write_kv(*caches, k, v, starts=[0, 0], lens=[600, 598])
    np.testing.assert_allclose(contents(caches[1])[1, 1, 597, 7], fits, rtol=0.01)


@pytest.mark.parametrize("format", CODE_DTYPES)
@pytest.mark.parametrize("per", ["token", "tensor"])
def test_the_largest_float_stays_finite_in_every_format(format, per):
    x = np.full((1, 1, 1, 8), np.finfo(np.float32).max)
    options = {} if format.startswith("mx") else {"per": per}
    np.testing.assert_allclose(sc.quantize(x, format, **options).dequantize(), x, rtol=0.26)
