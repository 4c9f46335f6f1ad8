"""The GPU's attention and merge against float64."""

import ml_dtypes
import numpy as np
import pytest

import splitcore as sc
from arrays import DTYPES, assert_same_bits, forbid_access, guarded, normal, qkv, scrambled
from block_masks import BlockCall
from gpus import ModelGpu
from random_calls import RandomCall
from reference import CODE_DTYPES, assert_accurate, reference

LENGTHS = ("q_lens", "kv_lens", "q_starts", "kv_starts")
halves = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
# One pair of widths for each tensor-core kernel.
widths = pytest.mark.parametrize(
    ("width", "v_width"), [(64, 64), (128, 128), (256, 256), (576, 512)]
)
both_tiles = pytest.mark.parametrize("queries", [3, 50])


class TensorCoreCall(RandomCall):
    dtypes = DTYPES[1:]
    widths = (32, 64, 64, 96, 128, 128, 256, 512)
    v_widths = (64, 128)


class TensorCoreBlockCall(BlockCall, TensorCoreCall):
    pass


def draw(seed):
    return (TensorCoreCall if seed % 2 else RandomCall)(seed)


def check(gpu, q, k, v, **options):
    result = gpu.wrap(sc.attention)(q, k, v, return_lse=True, **options)
    assert_accurate(result, q, k, v, **options)
    return result


def with_arrays_for_lengths(call, options, names):
    def array(lengths):
        lengths = np.array(lengths, call.pick(np.int32, np.int64))
        return scrambled(lengths[:, None] if call.chance(0.2) else lengths, call.rng)

    return {name: array(x) if name in names else x for name, x in options.items()}


@pytest.mark.parametrize("seed", range(160))
def test_attention_matches_float64(gpu, seed):
    call = draw(seed)
    names = [name for name in LENGTHS if call.chance(0.4)]
    if call.layout == "thd" or call.options["batch_invariant"]:
        names = [name for name in names if name != "q_lens"]
    options = with_arrays_for_lengths(call, call.options, names)
    result = gpu.wrap(sc.attention)(call.q, call.k, call.v, return_lse=True, **options)
    assert_accurate(result, call.q, call.k, call.v, **call.options)


@pytest.mark.parametrize("seed", range(1000, 1080))
def test_plans_for_many_workers_and_longer_lengths_match_float64(gpu, seed):
    call = draw(seed)
    longer = [length + call.pick(0, 0, 1, 77, 3000) for length in call.kv_lens]
    mask = gpu.put(call.options["mask"])
    plan, options = call.plan(call.pick(1, 3, 7, 40), longer, device="cuda", mask=mask)
    options = with_arrays_for_lengths(call, options, call.pick((), LENGTHS))
    workspace = guarded(np.full(plan.workspace_bytes, 0xFF, np.uint8)) if seed % 3 == 0 else None
    result = gpu.wrap(plan.run)(call.q, call.k, call.v, workspace, return_lse=True, **options)
    assert_accurate(result, call.q, call.k, call.v, **call.options)


@pytest.mark.parametrize("seed", range(60))
def test_block_masks_match_the_dense_mask(gpu, seed):
    call = (TensorCoreBlockCall if seed % 2 else BlockCall)(seed)
    if seed % 3 == 0:
        mask = gpu.put(call.options["mask"])
        plan, options = call.plan(call.pick(1, 7, 40), device="cuda", mask=mask)
        run, names = plan.run, LENGTHS
    else:
        run, options, names = sc.attention, call.options, ("kv_lens", "kv_starts")
    options = with_arrays_for_lengths(call, options, call.pick((), names))
    result = gpu.wrap(run)(call.q, call.k, call.v, return_lse=True, **options)
    assert_accurate(result, call.q, call.k, call.v, **call.dense_options)


@both_tiles
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_the_pages_of_hidden_blocks_are_never_read(gpu, dtype, queries):
    """The model runs on host memory, so there a read of an inaccessible page ends the process."""
    q, k, v = qkv(queries, 256, 64, heads=1, dtype=dtype)
    kept = np.r_[0:64, 192:256]
    arrays = gpu.put([q, guarded(k), guarded(v)])
    for x in arrays[1:] if isinstance(gpu, ModelGpu) else ():
        forbid_access(x.array[0, 0, 64:192])
    mask = sc.Mask(blocks=np.array([True, False, False, True]), block_size=64)
    result = gpu.get(sc.attention(*arrays, mask=mask, return_lse=True))
    assert_accurate(result, q, k[:, :, kept], v[:, :, kept])


def test_a_length_on_the_gpu_that_the_blocks_do_not_cover_gives_nan(gpu):
    q, pool = normal(2, 1, 1, 16), normal(4, 1, 16, 16)
    options = {"page_table": np.int32([[0, 1, 2, 3]] * 2), "kv_lens": np.int32([32, 33])}
    mask = sc.Mask(blocks=np.array([True, False]), block_size=16)
    out = gpu.wrap(sc.attention)(q, pool, pool, mask=mask, **options)
    np.testing.assert_allclose(out[:1], reference(q[:1], pool[:1], pool[:1])[0], atol=1e-5)
    assert np.isnan(out[1]).all()


@halves
@widths
@pytest.mark.parametrize("format", [None, "int8", "fp8_e4m3", "fp8_e5m2"])
def test_prefill_and_decode_in_one_paged_batch(gpu, dtype, width, v_width, format):
    q = normal(41, 4, width, dtype=dtype)
    k, v = normal(30, 16, 2, width, dtype=dtype), normal(30, 16, 2, v_width, dtype=dtype, seed=1)
    if format:
        k, v = (sc.quantize(x, format, layout="thd") for x in (k, v))
    table = np.random.default_rng(0).permutation(30).reshape(2, 15).astype(np.int32)
    lengths = {"q_lens": [40, 1], "kv_lens": [70, 239]}
    check(gpu, q, k, v, layout="thd", page_table=table, mask=sc.Mask.causal(), **lengths)


@halves
@both_tiles
@pytest.mark.parametrize("per", ["token", "channel"])
def test_quantised_keys_are_not_rounded(gpu, dtype, queries, per):
    q, k, v = qkv(queries, 60, 64, heads=1, dtype=dtype)
    k = sc.quantize(k, "int8", per)
    _, lse = check(gpu, q, k, sc.quantize(v, "int8", "channel"))
    np.testing.assert_allclose(lse, reference(q, k, v)[1], atol=1e-5)


@halves
@pytest.mark.parametrize("heads", [16, 40])
@pytest.mark.parametrize(
    "form", ["joined", "two parts", "plan without the extra", "int8", "fp8 and extra"]
)
def test_mla_decode(gpu, dtype, heads, form):
    q, latent = normal(2, heads, 1, 576, dtype=dtype), normal(2, 1, 150, 576, dtype=dtype)
    k, v, options = latent, latent[..., :512], {"kv_lens": [150, 33]}
    if form == "int8":
        k = sc.quantize(latent, "int8")
        v = sc.Quantized(k.data[..., :512], k.scale, format="int8")
    elif form != "joined":
        options["qk_extra"] = (q[..., 512:], latent[..., 512:])
        q, k = q[..., :512], v
    if form == "fp8 and extra":
        k = v = sc.quantize(k, "fp8_e4m3")
    if form != "plan without the extra":
        check(gpu, q, k, v, **options)
        return
    shape = {"q_heads": heads, "kv_heads": 1, "head_dim": 512, "dtype": dtype}
    plan = sc.plan(q_lens=[1, 1], kv_lens=[150, 150], **shape, device="cuda")
    assert_accurate(gpu.wrap(plan.run)(q, k, v, return_lse=True, **options), q, k, v, **options)


def test_an_extra_part_may_need_a_kernel_with_smaller_blocks_than_planned(gpu):
    q, k, v = qkv(100, 1300, 128, heads=1, dtype=np.float16)
    extra = qkv(100, 1300, 64, heads=1, dtype=np.float16)[:2]
    shape = {"q_heads": 1, "kv_heads": 1, "head_dim": 128, "dtype": "float16"}
    plan = sc.plan(q_lens=[100], kv_lens=[1300], **shape, device="cuda")
    assert plan.to_dict()["merges"]
    result = gpu.wrap(plan.run)(q, k, v, qk_extra=extra, return_lse=True)
    assert_accurate(result, q, k, v, qk_extra=extra)


@halves
@widths
@both_tiles
def test_hidden_keys_change_no_bit_and_visible_ones_show(gpu, dtype, width, v_width, queries):
    q, k, v = qkv(queries, 70, width, heads=1, dtype=dtype)
    v = k[..., :v_width] if v_width < width else v
    keep = np.ones((queries, 70), bool)
    keep[:, 5] = keep[::2, 66] = False
    attention = gpu.wrap(sc.attention)
    clean = attention(q, k, v, mask=sc.Mask(keep=keep))
    k[0, 0, 5] = v[0, 0, 5] = np.nan
    assert_same_bits(attention(q, k, v, mask=sc.Mask(keep=keep)), clean)
    v[0, 0, 66, [0, 9, -1]] = np.inf, -np.inf, np.nan
    out, _ = check(gpu, q, k, v, mask=sc.Mask(keep=keep))
    assert_same_bits(out[:, :, ::2], clean[:, :, ::2])


@pytest.mark.parametrize("size", [3e4, 1e-8])
@pytest.mark.parametrize("operand", [0, 1])
def test_quantised_q_and_k_may_leave_the_range_of_float16(gpu, size, operand):
    arrays = list(qkv(2, 40, 64, heads=1, dtype=np.float16))
    arrays[operand] = sc.quantize(arrays[operand].astype(np.float32) * np.float32(size), "int8")
    out = gpu.wrap(sc.attention)(*arrays, scale=1 / 8 / size)
    np.testing.assert_allclose(out, reference(*arrays, scale=1 / 8 / size)[0], atol=1e-3)


@halves
@pytest.mark.parametrize("format", ["int8", "fp8_e4m3", "fp8_e5m2"])
def test_every_code_keeps_its_value(gpu, dtype, format):
    codes = np.arange(256, dtype=np.uint8).view(CODE_DTYPES[format]).reshape(1, 1, 1, 256)
    q, v = np.zeros((1, 1, 1, 8), dtype), sc.Quantized(codes, 1.0, format=format)
    out = gpu.wrap(sc.attention)(q, q, v, out_dtype=np.float32)
    np.testing.assert_array_equal(out, codes.astype(np.float32))


@both_tiles
def test_extreme_scores_on_the_tensor_cores(gpu, queries):
    q, k, v = qkv(queries, 40, 64, heads=1, dtype=ml_dtypes.bfloat16)
    lowest = np.full((queries, 40), np.finfo(np.float32).min, np.float32)
    out = gpu.wrap(sc.attention)(q, k, v, bias=lowest, out_dtype=np.float32)
    np.testing.assert_allclose(out[0, 0, 0], v[0, 0].astype(np.float64).mean(0), atol=1e-6)
    huge = (q.astype(np.float32) * 2.0**60).astype(q.dtype)
    best = (huge[0, 0].astype(np.float64) @ k[0, 0].astype(np.float64).T).argmax(1)
    assert_same_bits(gpu.wrap(sc.attention)(huge, k, v)[0, 0], v[0, 0, best])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("workers", [1, 20])
def test_requests_pool_a_shared_prefix(gpu, dtype, workers):
    q, k, v = qkv(2, 30, 64, heads=4, kv_heads=2, batch=5, dtype=dtype)
    options = {"shared_prefix": qkv(1, 700, 64, heads=2, dtype=dtype)[1:], "sinks": normal(4)}
    problem = {"q_lens": [2, 1, 2, 0, 2], "mask": sc.Mask.causal()}
    shape = {"q_heads": 4, "kv_heads": 2, "head_dim": 64, "dtype": dtype, "shared_prefix_len": 700}
    plan = sc.plan(**problem, kv_lens=[30] * 5, **shape, device="cuda", workers=workers)
    assert plan.to_dict()["pooled"]["queries"]
    kv_lens = [30, 9, 0, 4, 1]
    result = gpu.wrap(plan.run)(q, k, v, kv_lens=np.array(kv_lens), return_lse=True, **options)
    assert_accurate(result, q, k, v, kv_lens=kv_lens, **problem, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_invariant_bits_depend_on_neither_the_batch_nor_the_plan(gpu, dtype):
    q, k, v = qkv(1, 2500, 64, heads=2, kv_heads=1, batch=3, dtype=dtype)
    lens = [900, 2500, 1300]
    options = {"sinks": normal(2), "return_lse": True}
    shape = {"q_heads": 2, "kv_heads": 1, "head_dim": 64, "dtype": dtype, "batch_invariant": True}
    plan = sc.plan(q_lens=[1] * 3, kv_lens=[9000] * 3, **shape, device="cuda", workers=9)
    together = gpu.wrap(plan.run)(q, k, v, kv_lens=np.array(lens), **options)
    for index, length in enumerate(lens):
        own = (x[index : index + 1, :, :length] for x in (q, k, v))
        alone = gpu.wrap(sc.attention)(*own, batch_invariant=True, **options)
        for part, whole in zip(alone, together, strict=True):
            assert_same_bits(part[0], whole[index])


def test_lists_go_to_the_tensors_device(gpu):
    q, k, v = qkv(1, 4, heads=2, batch=2)
    codes = (v * 20).astype(np.int8)
    lists = {"page_table": [[1], [0]], "sinks": [0.5, 1], "alibi_slopes": [0.25, 0.5]}
    on_gpu = sc.Quantized(gpu.put(codes), 0.125, format="int8")
    result = sc.attention(*gpu.put((q, k)), on_gpu, kv_lens=[3, 4], return_lse=True, **lists)
    arrays = {name: np.array(values) for name, values in lists.items()}
    assert_accurate(gpu.get(result), q, k, codes * np.float32(0.125), kv_lens=[3, 4], **arrays)


def assert_refuses_only(result, expected, sequence):
    for got, clean in zip(result, expected, strict=True):
        assert np.isnan(got[sequence]).all()
        assert_same_bits(np.delete(got, sequence, 0), np.delete(clean, sequence, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("page", [-1, 6, 2**40, -(2**63)])
def test_a_bad_page_id_gives_its_sequence_nan(gpu, dtype, page):
    q = normal(3, 2, 2, 64, dtype=dtype)
    k, v = (guarded(x) for x in qkv(1, 4, 64, batch=6, dtype=dtype)[1:])
    table = np.array([[0, 1, page], [2, 3, page], [4, 5, page]])
    options = {"kv_lens": [8, 5, 1], "page_table": table, "shared_prefix": (k[:1], v[:1])}
    expected = check(gpu, q, k, v, **options)
    table[1, 1] = page
    assert_refuses_only(gpu.wrap(sc.attention)(q, k, v, return_lse=True, **options), expected, 1)


@pytest.mark.parametrize("name", LENGTHS)
@pytest.mark.parametrize("value", [-1, 9, 2**63 - 1, -(2**63)])
def test_a_bad_length_gives_its_sequence_nan(gpu, name, value):
    arrays = [guarded(x) for x in qkv(8, 8, batch=3)]
    attention, given = gpu.wrap(sc.attention), np.array([2, 3, 4])
    expected = attention(*arrays, return_lse=True, **{name: given})
    assert_accurate(expected, *arrays, **{name: given.tolist()})
    given[2] = value
    assert_refuses_only(attention(*arrays, return_lse=True, **{name: given}), expected, 2)


def test_lengths_past_a_plan_or_a_mask_give_nan(gpu):
    q, k, v = qkv(2, 8, batch=2)
    plan = sc.plan(q_lens=[2, 2], kv_lens=[8, 6], q_heads=2, kv_heads=2, head_dim=16, device="cuda")
    paged = {"page_table": np.array([[0], [1]]), "bias": guarded(normal(2, 6))}
    for function, options in [
        (plan.run, {"kv_lens": np.array([7, 7])}),
        (plan.run, {"q_lens": np.array([2, 1])}),
        (sc.attention, {"kv_lens": np.array([6, 7]), **paged}),
        (sc.attention, {"kv_lens": np.array([4, 4]), "kv_starts": [4, 5]}),
    ]:
        out = gpu.wrap(function)(q, k, v, **options)
        assert np.isfinite(out[0]).all()
        assert np.isnan(out[1]).all()


@pytest.mark.parametrize("kv_lens", [[4, 4], [5, 5], [10, -1], [2**63 - 1, -(2**63) + 10]])
def test_packed_lengths_that_do_not_add_up_give_nan(gpu, kv_lens):
    q, k = normal(3, 2, 16), guarded(normal(9, 2, 16))
    out = gpu.wrap(sc.attention)(q, k, k, layout="thd", q_lens=[1, 2], kv_lens=np.array(kv_lens))
    assert np.isnan(out).all()


def test_many_sequences_take_several_uploads(gpu):
    kv_lens = np.arange(300) % 3
    q, k = normal(300, 1, 4), normal(300, 1, 4, seed=1)
    options = {"layout": "thd", "q_lens": [1] * 300}
    result = gpu.wrap(sc.attention)(q, k, k, kv_lens=kv_lens, return_lse=True, **options)
    assert_accurate(result, q, k, k, kv_lens=kv_lens.tolist(), **options)


@pytest.mark.parametrize("has_workspace", [False, True])
def test_one_graph_serves_many_decode_steps_and_outlives_its_plan(gpu, has_workspace):
    q, k, v = qkv(1, 600, 64, heads=4, kv_heads=1, batch=2, dtype=np.float16)
    shape = {"q_heads": 4, "kv_heads": 1, "head_dim": 64, "dtype": "float16"}
    plans = [sc.plan(q_lens=[1, 1], kv_lens=[600, 600], **shape, device="cuda")]
    workspace = gpu.put(np.zeros(plans[0].workspace_bytes, np.uint8)) if has_workspace else None
    tensors, kv_lens = gpu.put((q, k, v)), gpu.put(np.zeros(2, np.int64))
    result, replay = gpu.capture(
        lambda: plans.pop().run(*tensors, workspace, kv_lens=kv_lens, return_lse=True)
    )
    for lengths in ([1, 300], [600, 0], [129, 599]):
        gpu.assign(kv_lens, lengths)
        replay()
        assert_accurate(gpu.get(result), q, k, v, kv_lens=lengths)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [1, 64, 133])
def test_merge_joins_strided_and_empty_parts(gpu, dtype, width):
    q, k, v = qkv(5, 30, width, batch=2, dtype=dtype)
    rng = np.random.default_rng(width)
    options = {"return_lse": True, "out_dtype": np.float32}
    cuts = [slice(0, 7), slice(0), slice(7, 30)]
    outs, lses = zip(
        *(sc.attention(q, k[:, :, c], v[:, :, c], **options) for c in cuts), strict=True
    )
    outs[1][...] = np.nan
    parts = [[scrambled(x.astype(dtype), rng) for x in outs], [scrambled(x, rng) for x in lses]]
    assert_accurate(gpu.wrap(sc.merge)(*parts), q, k, v)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 2, 0, 8)])
def test_no_rows(gpu, shape):
    x = np.zeros(shape, np.float32)
    out, lse = gpu.wrap(sc.attention)(x, x, x, return_lse=True)
    assert gpu.wrap(sc.merge)([out], [lse])[0].shape == shape
