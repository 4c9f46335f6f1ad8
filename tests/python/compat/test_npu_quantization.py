"""The inference operators' quantisation modes, against Ascend's formulas."""

import einops
import pytest
import torch

from npu_reference import (
    TRIANGLE,
    Pages,
    Problem,
    assert_inference,
    load,
    random,
    sequences,
    store,
)
from splitcore.compat import torch_npu

pytestmark = pytest.mark.filterwarnings("ignore:Atlas A2")

infer = torch_npu.npu_fused_infer_attention_score
infer_v2 = torch_npu.npu_fused_infer_attention_score_v2
CAUSAL = {"sparse_mode": 3, "atten_mask": TRIANGLE}
KV_LENS = [150, 37]


def coded(queries=1, **options):
    return Problem([queries] * 2, KV_LENS, width=64, kv_dtype=torch.int8, **options)


def factors(mode, low, high, pages=None):
    """Random scales or offsets: as stored, and per sequence, broadcastable to [k, Nk, D]."""
    shape = {"tensor": (1,), 0: (2, 1, 64), 1: (2, 160), 2: (2,), 3: (2, 2, 160)}.get(mode)
    shape = shape or ((pages.count, pages.size) if mode == 4 else (pages.count, 2, pages.size))
    stored = torch.empty(shape).uniform_(low, high)
    stored = stored.half() if mode in ("tensor", 0, 2) else stored

    def of(b, k):
        if mode in (4, 5):
            by_slot = stored.movedim(-1, 1).flatten(0, 1)
            return by_slot[pages.slots(b, k)].view(k, -1, 1)
        if mode in (1, 3):
            return stored[b, ..., :k].movedim(-1, 0).reshape(k, -1, 1)
        return stored if mode == "tensor" else stored.view(2, -1)

    return stored, [of(b, k).double() for b, k in enumerate(KV_LENS)]


def dequantize(problem, modes, offsets, pages=None, step=0.02):
    """Turns the problem's codes into values. Returns the operator's keywords for that."""
    keywords = {}
    for name, parts, mode in zip(("key", "value"), (problem.k, problem.v), modes, strict=True):
        scale, scales = factors(mode, step / 4, step, pages)
        offset, shifts = factors(mode, -9, 9, pages) if offsets else (None, [0, 0])
        parts[:] = [(x + o) * s for x, o, s in zip(parts, shifts, scales, strict=True)]
        keywords[f"{name}_antiquant_scale"] = scale
        keywords[f"{name}_antiquant_offset"] = offset
        keywords[f"{name}_antiquant_mode"] = 0 if mode == "tensor" else mode
    return keywords


def two_to_a_byte(codes):
    codes = codes.view(torch.uint8) & 15
    return codes[..., ::2] | codes[..., 1::2] << 4


MODES = [("tensor", "tensor"), (0, 0), (0, 1), (1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(("layout", "queries"), [("BSH", 1), ("BNSD", 20), ("TND", 3)])
@pytest.mark.parametrize("modes", MODES)
def test_int8_caches(modes, layout, queries, offsets):
    problem = coded(queries)
    result = infer(**problem.arguments(layout), **dequantize(problem, modes, offsets), **CAUSAL)
    assert_inference(result, layout, problem.expected(3))


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize(("rank", "queries"), [(3, 1), (4, 1), (5, 1), (5, 16)])
@pytest.mark.parametrize("modes", [*MODES, (4, 4), (5, 5)])
def test_int8_pages(isa, modes, rank, queries, offsets):
    problem, pages = coded(queries), Pages(KV_LENS)
    arguments = problem.arguments("BNSD", pages, rank)
    result = infer(**arguments, **dequantize(problem, modes, offsets, pages), **CAUSAL)
    assert_inference(result, "BNSD", problem.expected(3))


def test_scales_by_token_belong_to_the_sequence_even_in_a_shared_page():
    problem, pages = coded(), Pages(KV_LENS)
    pages.table[1, 0] = pages.table[0, 0]
    for parts in (problem.k, problem.v):
        parts[1][:32] = parts[0][:32]
    result = infer(**problem.arguments("BSH", pages), **dequantize(problem, (1, 1), False))
    assert_inference(result, "BSH", problem.expected())


@pytest.mark.parametrize(("layout", "rank"), [("BNSD", 3), ("BNSD", 5), ("TND", None)])
def test_copied_caches_ignore_the_default_device(layout, rank):
    problem = coded()
    paging = (Pages(KV_LENS), rank) if rank else ()
    arguments = problem.arguments(layout, *paging) | dequantize(problem, (1, 1), False)
    with torch.device("meta"):
        result = infer(**arguments)
    assert_inference(result, layout, problem.expected())


def test_v2_names():
    problem = coded()
    arguments, old = problem.arguments("BSND", v2=True), dequantize(problem, (0, 1), True)
    for side in ("key", "value"):
        arguments[f"dequant_scale_{side}"] = old[f"{side}_antiquant_scale"]
        arguments[f"dequant_offset_{side}"] = old[f"{side}_antiquant_offset"]
    assert_inference(infer_v2(**arguments, value_quant_mode=1), "BSND", problem.expected())


@pytest.mark.parametrize("mode", ["tensor", 0, 1])
def test_stacked_scales_yield_to_separate_ones(mode):
    problem = coded()
    arguments, separate = problem.arguments("BNSD"), dequantize(problem, (mode, mode), True)
    stacked = {
        f"antiquant_{part}": torch.stack(
            [separate[f"{side}_antiquant_{part}"].squeeze() for side in ("key", "value")]
        )
        for part in ("scale", "offset")
    }
    result = infer(**arguments, **stacked, antiquant_mode=separate["key_antiquant_mode"])
    assert_inference(result, "BNSD", problem.expected())
    result = infer(**arguments, **separate, antiquant_scale=stacked["antiquant_scale"] * 2)
    assert_inference(result, "BNSD", problem.expected())


def test_int8_shared_prefix():
    problem = coded(4)
    keys, values = sequences([20, 20], 2, 64, torch.int8)
    arguments = problem.arguments("BNSD") | {
        "key_shared_prefix": store([keys], "BNSD"),
        "value_shared_prefix": store([values], "BNSD"),
    }
    problem.k = [torch.cat([keys, k]) for k in problem.k]
    problem.v = [torch.cat([values, v]) for v in problem.v]
    result = infer(**arguments, **dequantize(problem, (0, 0), True), **CAUSAL)
    assert_inference(result, "BNSD", problem.expected(3))


@pytest.mark.parametrize("layout", ["BSH", "BNSD"])
@pytest.mark.parametrize("mode", [0, 3])
def test_int4(layout, mode):
    problem = coded()
    problem.k, problem.v = ([x // 16 for x in parts] for parts in (problem.k, problem.v))
    arguments = problem.arguments(layout)
    for name in ("key", "value"):
        arguments[name] = two_to_a_byte(arguments[name]).view(torch.int32)
    result = infer(**arguments, **dequantize(problem, (mode, mode), True, step=0.2))
    assert_inference(result, layout, problem.expected())


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2])
def test_fp4(dtype, paged):
    problem = coded()
    arguments = problem.arguments("BNSD", Pages(KV_LENS) if paged else None, 4)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    values = torch.cat([magnitudes, -magnitudes])
    for name, parts in (("key", problem.k), ("value", problem.v)):
        scale = torch.randint(124, 128, (1, 2, 2, 150, 2), dtype=torch.uint8)
        arguments[name] = two_to_a_byte(arguments[name]).view(dtype)
        arguments |= {f"{name}_antiquant_scale": scale, f"{name}_antiquant_mode": 6}
        each = einops.repeat(2 ** (scale[0].double() - 127), "b n s g -> b s n (g 32)")
        parts[:] = [values[x.long() & 15] * each[b, : len(x)] for b, x in enumerate(parts)]
    assert_inference(infer(**arguments), "BNSD", problem.expected())


@pytest.mark.parametrize("form", ["packed", "paged", "bytes"])
@pytest.mark.parametrize("mode", [0, 3])
def test_mxfp8(mode, form):
    fp8 = torch.float8_e4m3fn
    problem = Problem([20, 3], KV_LENS, width=128)
    problem.q, problem.k, problem.v = (
        [x.to(fp8).view(torch.uint8) for x in parts] for parts in (problem.q, problem.k, problem.v)
    )
    pages = Pages(KV_LENS, 128) if form == "paged" else None
    arguments = problem.arguments("TND", pages, 4, v2=True)

    def scale(parts, shape_of, pattern):
        scales = [torch.randint(125, 129, shape_of(x), dtype=torch.uint8) for x in parts]
        parts[:] = [
            x.view(fp8).double() * einops.repeat(2 ** (s.double() - 127), pattern)[: len(x)]
            for x, s in zip(parts, scales, strict=True)
        ]
        return scales

    q, k = (
        scale(parts, lambda x: (*x.shape[:2], 2, 2), "t n g p -> t n (g p 32)")
        for parts in (problem.q, problem.k)
    )
    v = scale(problem.v, lambda x: (-(-len(x) // 64), 2, 128, 2), "g n d p -> (g p 32) n d")
    q = torch.cat(q)
    if pages:
        k = pages.store([x.flatten(2) for x in k], 4).unflatten(-1, (2, 2))
        by_token = [x.flatten(2).repeat_interleave(64, 0) for x in v]
        v = pages.store(by_token, 4)[:, :, ::64].unflatten(-1, (128, 2))
    else:
        k, v = torch.cat(k), torch.cat(v)
    if form == "bytes":
        q = einops.rearrange(q, "t (n h) g p -> n t h g p", n=2)
    for name, scales in (("query", q), ("key", k), ("value", v)):
        if form == "bytes":
            arguments[f"{name}_dtype"] = fp8
            arguments[f"dequant_scale_{name}_dtype"] = torch_npu.float8_e8m0fnu
        else:
            arguments[name], scales = arguments[name].view(fp8), scales.view(torch.float8_e8m0fnu)
        arguments[f"dequant_scale_{name}"] = scales

    out_dtype = torch.bfloat16 if mode else None
    modes = {"query_quant_mode": 6, "key_quant_mode": 6, "value_quant_mode": 8}
    result = infer_v2(**arguments, **modes, **(CAUSAL if mode else {}), out_dtype=out_dtype)
    assert result[0].dtype == (out_dtype or torch.float16)
    assert_inference(result, "TND", problem.expected(mode))


def assert_rounded(codes, exact):
    assert codes.dtype == torch.int8
    assert (codes - exact.clamp(-128, 127)).abs().max() <= 0.501


@pytest.mark.parametrize("layout", ["BSH", "BNSD_BSND", "TND_NTD"])
@pytest.mark.parametrize(("shape", "has_offset"), [((1,), False), ((4, 32), True), ((128,), True)])
def test_int8_output(isa, layout, shape, has_offset):
    problem = Problem([5, 30], [60, 30])
    scale = torch.empty(shape).uniform_(60, 150)
    offset = random(*shape, dtype=torch.float32) * 9
    quantization = {"quant_scale2": scale, "quant_offset2": offset if has_offset else None}
    out, _ = infer(**problem.arguments(layout), **quantization, **CAUSAL)
    scale, offset = (x.view(-1, min(x.numel(), 32)) for x in (scale, offset * has_offset))
    assert (out.min(), out.max()) == (-128, 127)
    parts = load(out, layout.split("_")[-1], problem.q_lens, 4)
    for codes, rows in zip(parts, problem.expected(3), strict=True):
        assert_rounded(codes, rows.out * scale + offset)


def test_int8_output_rounds_ties_to_even():
    value = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 300, -300, 7] * 2).half().view(1, 1, 16)
    out, _ = infer(value, value, value, quant_scale2=torch.ones(1))
    assert out.flatten().tolist() == [0, 2, 2, 0, -2, 127, -128, 7] * 2


@pytest.mark.parametrize("int8_out", [False, True])
@pytest.mark.parametrize("q_lens", [[2, 1], [30, 9]])
def test_int8_throughout_rounds_the_weights(isa, q_lens, int8_out):
    problem = Problem(q_lens, [700, 37], dtype=torch.int8)
    # Scores are then multiples of 0.1, which keeps every weight far from a tie.
    problem.q, problem.k = ([x // 40 for x in parts] for parts in (problem.q, problem.k))
    scores, levels, values = torch.tensor([[0.1 / problem.scale], [7.0], [0.003]])
    scales = {"dequant_scale1": scores, "quant_scale1": levels, "dequant_scale2": values}
    if int8_out:
        scales["quant_scale2"] = torch.tensor([50.0])
        scales["dequant_scale1"] = scores.view(torch.int32).long()
    result = infer(**problem.arguments("BNSD"), **scales, **CAUSAL)
    expected = problem.expected(
        3,
        scale=problem.scale * scores.item(),
        round_weights=lambda weights: (weights * levels).round() * values.double(),
    )
    if int8_out:
        for codes, rows in zip(load(result[0], "BNSD", q_lens, 4), expected, strict=True):
            assert_rounded(codes, rows.out * 50)
    else:
        assert result[0].dtype == torch.float16
        assert_inference(result, "BNSD", expected)
