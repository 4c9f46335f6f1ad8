"""Small inputs of the kinds on which attention kernels are known to fail."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import splitcore as sc
from arrays import DTYPES, assert_same_bits, column, normal, qkv
from reference import CODE_DTYPES, check, reference

pytestmark = pytest.mark.usefixtures("isa")

# A group of 1 gives few rows, which run the decode kernels. A group of 9 runs the prefill kernels.
both_kernels = pytest.mark.parametrize("group", [1, 9])


@both_kernels
def test_a_wholly_hidden_row_is_zero_and_leaves_the_others_alone(group):
    q, k, v = qkv(8, 8, heads=group, kv_heads=1)
    others = np.arange(8) != 3
    keep = np.broadcast_to(others[:, None], (8, 8))
    out, lse = check(q, k, v, mask=sc.Mask(keep=keep))
    assert_array_equal(out[:, :, 3], 0)
    assert_array_equal(lse[:, :, 3], -np.inf)
    assert_same_bits(out[:, :, others], sc.attention(q, k, v)[:, :, others])


@both_kernels
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_lowest_finite_bias_gives_the_mean(group, dtype):
    q, k, v = qkv(8, 8, heads=group, kv_heads=1)
    bias = np.zeros((8, 8), dtype)
    bias[3] = np.finfo(dtype).min
    out, lse = sc.attention(q, k, v, bias=bias, return_lse=True)
    assert_allclose(out[0, :, 3], np.tile(v[0, 0].mean(0), (group, 1)), atol=1e-6)
    assert np.isfinite(lse).all()


def test_first_tiles_that_are_wholly_hidden():
    behind = np.arange(640)[:, None] - np.arange(640)
    keep = (behind >= 0) & (behind < 10)
    for options in ({"mask": sc.Mask(keep=keep)}, {"bias": np.where(keep, 0, -np.inf)}):
        assert np.isfinite(check(*qkv(640, 640, width=4), **options)[0]).all()


@both_kernels
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("operand", [1, 2])
@pytest.mark.parametrize("format", [None, *CODE_DTYPES])
@pytest.mark.parametrize("hider", ["causal", "keep", "bias", "tree"])
def test_a_hidden_key_changes_no_bit(group, poison, operand, format, hider):
    def run(q, k, v):
        k, v = (x if format is None else sc.quantize(x, format) for x in (k, v))
        return sc.attention(q, k, v, **options)

    visible = np.tri(4, 8, 4, dtype=bool)
    options = {
        "causal": {"mask": sc.Mask.causal()},
        "keep": {"mask": sc.Mask(keep=visible)},
        "bias": {"bias": np.where(visible, 0, -np.inf)},
        "tree": {"mask": sc.Mask(tree=visible[None, :, 4:])},
    }[hider]
    arrays = qkv(4, 8, width=40, heads=group, kv_heads=1)
    clean = run(*arrays)
    arrays[operand][0, 0, 7, 5] = poison
    out = run(*arrays)
    assert_same_bits(out[:, :, :3], clean[:, :, :3])
    if operand == 2 or np.isnan(poison):
        assert not np.isfinite(out[:, :, 3, 5]).any()


@both_kernels
@pytest.mark.parametrize("format", ["fp8_e4m3", "fp8_e5m2", "mxfp8"])
@pytest.mark.parametrize("size", [1, 1e-35])
def test_a_hidden_nan_code_changes_no_bit(group, format, size):
    q, k, v = qkv(2, 8, width=32, heads=group, kv_heads=1)
    v = sc.quantize(v * np.float32(size), format)
    clean = sc.attention(q, k, v, mask=sc.Mask.causal())
    v.data[0, 0, 7, 5] = np.nan
    out, _ = check(q, k, v, mask=sc.Mask.causal())
    assert_same_bits(out[:, :, 0], clean[:, :, 0])


@both_kernels
@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_hidden_scale_that_overflows_changes_no_bit(group, format, dtype):
    q, k, v = qkv(2, 8, width=64, heads=group, kv_heads=1, dtype=dtype)
    v = sc.quantize(v, format)
    clean = sc.attention(q, k, v, mask=sc.Mask.causal())
    v.scale.view(np.uint8)[0, 0, 7, 1] = 254
    assert_same_bits(sc.attention(q, k, v, mask=sc.Mask.causal())[:, :, 0], clean[:, :, 0])


@both_kernels
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("format", [None, "int8"])
def test_a_visible_nan_reaches_exactly_the_rows_that_see_it(group, operand, format):
    q, k, v = arrays = qkv(4, 300, heads=group, kv_heads=1)
    arrays[operand][0, 0, -2, 1] = np.nan
    if format:
        k, v = sc.quantize(k, format), sc.quantize(v, format)
    assert np.isnan(check(q, k, v, mask=sc.Mask.causal())[0]).any()


def test_a_visible_nan_value_shows_even_where_its_weight_underflows():
    k, v = column(0, -200, 0), column(1, np.nan, 1)
    out = sc.attention(column(1), k, v, mask=sc.Mask(keep=np.array([True, True, False])))
    assert np.isnan(out).all()


def test_spare_slots_and_free_pages_are_never_read():
    q, table = normal(1, 2, 3, 16), np.array([[5, 0, 3, 2, -1]])
    results = []
    for filler in (0, np.nan):
        k, v = normal(6, 2, 4, 16, seed=1), normal(6, 2, 4, 16, seed=2)
        for pool in (k, v):
            pool[[1, 4]] = pool[2, :, 1:] = filler
        results.append(check(q, k, v, page_table=table, kv_lens=[13])[0])
    assert_same_bits(*results)


@pytest.mark.parametrize("scale", [0, -1.5])
def test_a_scale_of_zero_or_less_does_not_undo_the_mask(scale):
    ones = column(1, 1)
    out = sc.attention(ones, ones, column(1, 3), scale=scale, mask=sc.Mask.causal())
    assert_array_equal(out.ravel(), [1, 2])


@pytest.mark.parametrize("queries", [1, 40])
def test_float16_does_not_overflow_on_the_way(queries):
    def full(tokens, width, value):
        return np.full((1, 1, tokens, width), value, np.float16)

    assert_array_equal(sc.attention(full(queries, 8, 0), full(4096, 8, 0), full(4096, 8, 100)), 100)
    assert_array_equal(sc.attention(full(queries, 128, 300), full(9, 128, 300), full(9, 8, 2)), 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_new_tokens_after_a_cache_with_a_partial_last_tile(dtype):
    check(*qkv(5, 42, 64, heads=8, kv_heads=2, dtype=dtype), mask=sc.Mask.causal())


def test_the_soft_cap_comes_before_the_bias():
    bias = np.array([0, -np.inf], np.float32)
    assert sc.attention(column(0), column(0, 0), column(0, 1000), bias=bias, softcap=1) == 0


def test_lse_is_the_same_whole_or_merged():
    q, k, v = column(0), column(0, 0, 0, 0), column(1, 2, 3, 4)
    parts = [sc.attention(q, k[:, :, s], v[:, :, s], return_lse=True) for s in np.s_[:1, 1:]]
    for out, lse in (sc.attention(q, k, v, return_lse=True), sc.merge(*zip(*parts, strict=True))):
        assert_allclose([out.item(), lse.item()], [2.5, math.log(4)], rtol=1e-6)


@pytest.mark.parametrize(("keys", "empty_rows"), [(2, 3), (0, 5)])
def test_more_queries_than_keys(keys, empty_rows):
    out, lse = check(*qkv(5, keys), mask=sc.Mask.causal())
    assert_array_equal(out[:, :, :empty_rows], 0)
    assert_array_equal(lse[:, :, :empty_rows], -np.inf)


def test_a_sink_is_the_lse_of_an_empty_row_but_not_of_padding():
    out, lse = check(*qkv(2, 0), sinks=np.float32([1.5, -2]), q_lens=[1])
    assert_array_equal(out, 0)
    assert_array_equal(lse[0], [[1.5, -np.inf], [-2, -np.inf]])


@pytest.mark.parametrize(("align", "expected"), [("bottom_right", 2.5), ("top_left", 1)])
def test_causal_alignment(align, expected):
    mask = sc.Mask.causal(align)
    assert sc.attention(column(0), column(0, 0, 0, 0), column(1, 2, 3, 4), mask=mask) == expected


def test_a_window_of_four_is_three_to_the_left():
    zeros = column(*[0] * 8)
    assert sc.attention(zeros, zeros, column(*range(8)), mask=sc.Mask.window(3))[0, 0, -1] == 5.5


@pytest.mark.parametrize("field", ["left", "right", "offset"])
@pytest.mark.parametrize("value", [2**63 - 1, 2**63 - 2, -(2**63), 2**31, -(2**31)])
def test_extreme_band_values_do_not_wrap(field, value):
    check(*qkv(5, 9), mask=sc.Mask(**{"left": 2, "right": 1, field: value}))


@both_kernels
@pytest.mark.parametrize("dtype", DTYPES)
def test_strides_change_no_bit(group, dtype):
    q, k, v = qkv(3, 150, 40, heads=2 * group, kv_heads=2, dtype=dtype)
    for arrays in [
        (np.repeat(q, 2, -1)[..., ::2], k, v),
        (q, np.broadcast_to(k[:, :1], k.shape), v),
        (q, np.broadcast_to(k[:, :, :1], k.shape), v),
        (q[:, ::-1], k[:, :, ::-1], v[..., ::-1]),
        tuple(np.asfortranarray(x) for x in (q, k, v)),
        tuple(x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (q, k, v)),
    ]:
        assert_same_bits(check(*arrays)[0], sc.attention(*(x.copy() for x in arrays)))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("wide_output", [False, True])
@pytest.mark.parametrize("format", [None, *CODE_DTYPES])
def test_a_caches_element_stride_changes_no_bit(dtype, wide_output, format):
    def spread(x):
        if format is None:
            return np.repeat(x, 2, -1)[..., ::2]
        return sc.Quantized(np.repeat(x.data, 2, -1)[..., ::2], x.scale, format=format)

    q, k, v = qkv(1, 300, 64, heads=8, kv_heads=2, dtype=dtype)
    k, v = (x if format is None else sc.quantize(x, format) for x in (k, v))
    options = {"out_dtype": np.float32 if wide_output else dtype}
    assert_same_bits(check(q, spread(k), spread(v), **options)[0], sc.attention(q, k, v, **options))


def test_empty_sequences_among_others():
    q, k = normal(2, 2, 8), normal(8, 2, 8)
    check(q, k, k, layout="thd", q_lens=[0, 1, 0, 1], kv_lens=[0, 3, 0, 5])
    for lens in ([], [0, 0]):
        out, lse = check(q[:0], k[:0], k[:0], layout="thd", q_lens=lens, kv_lens=lens)
        assert (out.shape, lse.shape) == ((0, 2, 8), (0, 2))
    assert sc.attention(*qkv(3, 4, batch=0)).shape == (0, 2, 3, 16)


@pytest.mark.parametrize("queries", [1, 33])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("width", "v_width"),
    [(1, 1), (59, 59), (72, 72), (96, 96), (512, 512), (192, 128), (576, 512), (1024, 1024)],
)
def test_widths(queries, dtype, width, v_width):
    q, k, _ = qkv(queries, 70, width, heads=4, kv_heads=2, dtype=dtype)
    check(q, k, normal(1, 2, 70, v_width, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_lengths_may_be_a_column(dtype):
    arrays = qkv(1, 8, batch=2)
    out = sc.attention(*arrays, kv_lens=np.array([[3], [8]], dtype))
    assert_same_bits(out, check(*arrays, kv_lens=[3, 8])[0])


@pytest.mark.parametrize(("heads", "queries"), [(4, 1), (4, 9), (1, 700)])
def test_batch_invariance(heads, queries):
    q, k, v = qkv(queries, 4096, 32, heads=heads, kv_heads=1, batch=32 if queries == 1 else 3)
    lens = [4096, *range(100, 100 + 37 * (len(q) - 1), 37)]
    options = {"batch_invariant": True, "mask": sc.Mask.causal()}
    order = np.random.default_rng(0).permutation(256)
    pools = [x[0].reshape(1, 256, 16, 32).swapaxes(0, 1)[np.argsort(order)] for x in (k, v)]
    alone, _ = check(q[:1], k[:1], v[:1], **options)
    for threads in (1, 2, 7):
        sc.set_num_threads(threads)
        assert_same_bits(sc.attention(q[:1], k[:1], v[:1], **options), alone)
        assert_same_bits(sc.attention(q, k, v, kv_lens=lens, **options)[:1], alone)
        paged = sc.attention(q[:1], *pools, page_table=order[None], kv_lens=[4096], **options)
        assert_same_bits(paged, alone)


def test_an_fp8_cache_applies_its_scale():
    v = sc.Quantized(column(2, dtype=CODE_DTYPES["fp8_e4m3"]), 0.25, format="fp8_e4m3")
    assert sc.attention(column(1), column(1), v) == 0.5


def test_offsets_past_two_gibibytes():
    q, k, v = qkv(2, 3, batch=2)
    far = np.zeros((2, 2**29 + 8), np.float32)[:, : k[0].size].reshape(k.shape)
    far[...] = k
    assert far.strides[0] > 2**31
    assert_same_bits(sc.attention(q, far, v), sc.attention(q, k, v))


@pytest.mark.parametrize("width", [576, 1024])
def test_long_dot_products_keep_their_precision(width):
    q, k, v = (size * x for size, x in zip((4, 2, 4), qkv(64, 256, width), strict=True))
    scores = q @ k.swapaxes(2, 3) / np.float32(width**0.5)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    plain = weights / weights.sum(-1, keepdims=True) @ v
    exact = reference(q, k, v)[0]
    assert abs(sc.attention(q, k, v) - exact).max() <= 2 * abs(plain - exact).max() + 1e-5


@both_kernels
def test_an_infinitely_bad_key_has_no_weight(group):
    q, k, v = qkv(2, 3, 13, heads=group, kv_heads=1)
    k[0, 0, 1, 6] = k[0, 0, 1, 10] = -np.inf
    assert np.isfinite(check(abs(q), k, v)[0]).all()


def test_invariant_parts_grow_with_the_position():
    arrays = qkv(1, 150_000, 16, heads=1)
    out, _ = check(*arrays, batch_invariant=True)
    problem = {"q_lens": [1], "q_heads": 1, "kv_heads": 1, "head_dim": 16, "workers": 3}
    plan = sc.plan(**problem, kv_lens=[2**31 - 1], batch_invariant=True)
    assert plan.to_dict()["merges"][0]["parts"] < 300
    assert_same_bits(plan.run(*arrays, kv_lens=[150_000]), out)


def test_an_lse_of_plus_infinity_marks_an_empty_part_too():
    junk, empty = np.full((2, 3), np.nan, np.float32), np.full(2, np.inf, np.float32)
    out, lse = sc.merge([junk, normal(2, 3), junk], [empty, normal(2), -empty])
    assert (out.tolist(), lse.tolist()) == (normal(2, 3).tolist(), normal(2).tolist())
    out, lse = sc.merge([junk, junk], [empty, empty])
    assert (out.tolist(), lse.tolist()) == ([[0] * 3] * 2, [-np.inf] * 2)


def test_large_parts_merge_without_overflow():
    outs = [np.full((2, 3), value, np.float32) for value in (3e38, 3e38, -3e38, 3e38)]
    assert_allclose(sc.merge(outs, [np.zeros(2, np.float32)] * 4)[0], 1.5e38, rtol=1e-6)


@both_kernels
@pytest.mark.parametrize(
    ("dtype", "format"), [(np.float32, None), (DTYPES[2], None), (np.float32, "int8")]
)
@pytest.mark.parametrize("size", [1e36, 3e38])
def test_large_values_do_not_overflow_on_the_way(group, dtype, format, size):
    q, k, _ = qkv(2, 700, 32, heads=group, kv_heads=1, dtype=dtype)
    v = (size * np.random.default_rng(0).uniform(0.8, 1, k.shape)).astype(dtype)
    v = sc.quantize(v, format) if format else v
    options = {"mask": sc.Mask.causal(), "scale": 0.01, "sinks": np.zeros(group, np.float32)}
    out = sc.attention(q, k, v, **options).astype(np.float64)
    exact = dtype is np.float32 and format is None
    assert_allclose(out, reference(q, k, v, **options)[0], rtol=3e-6 if exact else 5e-3)
