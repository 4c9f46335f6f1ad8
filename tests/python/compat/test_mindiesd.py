"""MindIE-SD's attention functions, against Ascend's formulas."""

import sys
from importlib import import_module

import pytest
import torch

from npu_reference import INF, Problem, assert_close, load, random, store, totals
from splitcore import compat
from splitcore.compat.mindiesd import attention_forward, attention_forward_varlen, laser_attention


def tensors(problem, layout):
    return [store(parts, layout) for parts in (problem.q, problem.k, problem.v)]


def assert_out(out, layout, problem, expected):
    for actual, rows in zip(load(out, layout, problem.q_lens, 4), expected, strict=True):
        assert_close(actual, rows.out)


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
@pytest.mark.parametrize("shape", [None, (9, 14), (2, 1, 9, 14), (2, 4, 9, 14)])
@pytest.mark.parametrize(
    "backend", [{}, {"fused": False}, {"opt_mode": "manual", "op_type": "ascend_laser_attention"}]
)
def test_forward_keeps_where_the_mask_is_true(layout, shape, backend):
    problem = Problem([9, 9], [14, 14])
    mask = None if shape is None else torch.rand(shape) < 0.6
    out = attention_forward(*tensors(problem, layout), mask, head_first=layout == "BNSD", **backend)
    keep = torch.as_tensor(True if mask is None else mask).expand(2, 4, 9, 14)
    assert_out(out, layout, problem, problem.expected(each=lambda b, q, k: {"keep": keep[b]}))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [None, 0.4])
def test_varlen(causal, scale):
    problem = Problem([5, 0, 12], [9, 3, 7])
    problem.scale = scale or problem.scale
    lists = torch.tensor([0, *totals(problem.q_lens)]).int(), [0, *totals(problem.kv_lens)]
    out = attention_forward_varlen(
        *tensors(problem, "TND"), *lists, softmax_scale=scale, causal=causal
    )
    assert_out(out, "TND", problem, problem.expected(3 if causal else 1))


@pytest.mark.parametrize("padding", [INF, 0, 56])
@pytest.mark.parametrize("masked", [False, True])
def test_laser_hides_padded_keys_and_writes_its_statistics(padding, masked):
    problem = Problem([20, 20], [256, 256], width=128)
    mask = torch.rand(20, 256) < (0.5 if masked else 0)
    statistics, out = laser_attention(
        *tensors(problem, "BNSD"),
        mask if masked else None,
        None,
        None,
        problem.scale,
        4,
        "BNSD",
        1.0,
        padding,
    )
    expected = problem.expected(keep=~mask & (torch.arange(256) < 256 - padding % INF))
    assert out.dtype == statistics.dtype == torch.float32
    assert_out(out, "BNSD", problem, expected)
    assert_close(statistics, torch.stack([rows.lse.T for rows in expected]))


def test_laser_scores_may_pass_the_range_of_float16():
    q, k = torch.full((1, 1, 1, 16), 100.0).half(), torch.full((1, 1, 3, 16), -100.0).half()
    k[0, 0, 1] = -99
    v = random(1, 1, 3, 16)
    statistics, out = laser_attention(q, k, v, head_num=1, pre_tokens=1)
    assert statistics.item() == -158400
    assert torch.equal(out[0, 0, 0], v[0, 0, 1].float())


X, PACKED = random(1, 2, 4, 16), random(6, 2, 16)
ARGUMENTS = {
    attention_forward: {"query": X, "key": X, "value": X},
    laser_attention: {"query": X, "key": X, "value": X},
    attention_forward_varlen: {"q": PACKED, "k": PACKED, "v": PACKED}
    | {"cu_seqlens_q": [0, 2, 6], "cu_seqlens_k": [0, 2, 6]},
}


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (attention_forward, {"scale": 1}, "expected a Python float"),
        (attention_forward, {"query": PACKED}, "expected the axes BSND"),
        (attention_forward, {"attn_mask": random(2, 2)}, "attn_mask has dtype"),
        (attention_forward, {"attn_mask": torch.ones(1, 2, 2).bool()}, "rank of attn_mask is 3"),
        (attention_forward, {"causal": True}, "unknown key 'causal'"),
        (attention_forward, {"opt_mode": "fast"}, "opt_mode is 'fast'"),
        (attention_forward, {"opt_mode": "manual", "op_type": "x"}, "op_type is 'x'"),
        (attention_forward_varlen, {"dropout_p": 0.1}, "dropout is not offered"),
        (attention_forward_varlen, {"max_seqlen_q": 4}, "max_seqlen_q was given"),
        (attention_forward_varlen, {"deterministic": False}, "deterministic was given"),
        (attention_forward_varlen, {"cu_seqlens_q": [1, 2, 6]}, r"cu_seqlens_q\[0\] is 1"),
        (attention_forward_varlen, {"cu_seqlens_q": [0, -2, 6]}, "cu_seqlens_q holds -2"),
        (attention_forward_varlen, {"cu_seqlens_k": [0, 7, 6]}, "cu_seqlens_k falls from 7 to 6"),
        (attention_forward_varlen, {"cu_seqlens_k": [0, 6]}, "has 2 entries; expected 3"),
        (laser_attention, {"keep_prob": 0.5}, "dropout is not offered"),
        (laser_attention, {"alibi_mask": X}, "alibi_mask was given"),
        (laser_attention, {"pre_tokens": 5}, "pre_tokens is 5"),
        (laser_attention, {"query": random(1, 2, 4, 256)}, "at most 128"),
    ],
)
def test_refusals(function, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        function(**ARGUMENTS[function] | changes)


def test_install_serves_the_paths_that_models_import():
    assert compat.install("mindiesd")
    try:
        for path in ("mindiesd", "mindiesd.layers.flash_attn.attention_forward"):
            assert import_module(path).attention_forward is attention_forward
        import mindiesd.layers._custom_ops as operators
        import mindiesd.layers.flash_attn.sparse_flash_attn
        from mindiesd.layers import _custom_ops
        from mindiesd.layers.flash_attn.sparse_flash_attn import sparse_attention

        assert callable(_custom_ops.ada_block_sparse_attention)
        assert operators is _custom_ops
        assert mindiesd.layers.flash_attn.sparse_flash_attn.sparse_attention is sparse_attention
        assert mindiesd.layers.flash_attn.attention_forward is attention_forward
    finally:
        for name in [name for name in sys.modules if name.startswith("mindiesd")]:
            del sys.modules[name]
