"""Every function that merges accepts every adapter's lse, including that of an empty part.

An empty row's lse is +inf in flash-attn and in Ascend's inference operators, and -inf elsewhere.
"""

import pytest
import torch

import splitcore as sc
import splitcore.torch
from splitcore.compat import flash_attn, mindiesd, torch_npu

QUERIES, HEADS, WIDTH, SCALE = 3, 2, 16, 0.25

# Each source takes [1, tokens, heads, width] tensors and attends to the first `keys` keys. It
# returns out as [queries, heads, width] and lse as [queries, heads].


def hidden(k, keys):
    return (torch.arange(k.shape[1]) >= keys).expand(QUERIES, -1)


def direct(q, k, v, keys):
    out, lse = sc.attention(q, k, v, layout="bshd", kv_lens=[keys], return_lse=True)
    return out[0], lse[0]


def flash_padded(q, k, v, keys):
    out, lse, _ = flash_attn.flash_attn_func(q, k[:, :keys], v[:, :keys], return_attn_probs=True)
    return out[0], lse[0].T


def flash_packed(q, k, v, keys):
    totals = torch.tensor([[0, QUERIES], [0, keys]])
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        q[0], k[0], v[0], *totals, QUERIES, keys, return_attn_probs=True
    )
    return out, lse.T


def flash_cache(q, k, v, keys):
    out, lse = flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=keys, return_softmax_lse=True
    )
    return out[0], lse[0].T


def npu_inference(q, k, v, keys):
    options = {"input_layout": "BSND", "num_heads": HEADS, "scale": SCALE}
    out, lse = torch_npu.npu_fused_infer_attention_score(
        q, k, v, actual_seq_lengths_kv=[keys], softmax_lse_flag=True, **options
    )
    return out[0], lse[0, :, :, 0].T


def npu_training(q, k, v, keys):
    out, maxima, sums, *_ = torch_npu.npu_fusion_attention(
        q, k, v, HEADS, "BSND", atten_mask=hidden(k, keys), scale=SCALE
    )
    return out[0], (maxima + sums.log())[0, :, :, 0].T


def npu_update(q, k, v, keys):
    out, lse = direct(q, k, v, keys)
    out, lse = torch_npu.npu_attention_update([lse.flatten()], [out.flatten(0, 1)], 1)
    return out.view(QUERIES, HEADS, WIDTH), lse.view(QUERIES, HEADS)


def laser(q, k, v, keys):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    lse, out = mindiesd.laser_attention(*heads_first, hidden(k, keys), scale_value=SCALE)
    return out[0].transpose(0, 1), lse[0].T


FLASH_SOURCES = [flash_padded, flash_packed, flash_cache]
ASCEND_SOURCES = [npu_inference, npu_training, npu_update, laser]
MERGES = {
    "merge": sc.merge,
    "operator": torch.ops.splitcore.merge,
    "update": lambda outs, lses: torch_npu.npu_attention_update(lses, outs, 1),
}


@pytest.mark.parametrize("merge", MERGES)
@pytest.mark.parametrize("source", [direct, *FLASH_SOURCES, *ASCEND_SOURCES])
def test_empty_parts_change_nothing(source, merge):
    torch.manual_seed(0)
    q = torch.randn(1, QUERIES, HEADS, WIDTH).half()
    k, v = torch.randn(2, 1, 9, HEADS, WIDTH).half()

    def merged(*spans):
        parts = [source(q, k[:, first:], v[:, first:], keys) for first, keys in spans]
        outs = [out.flatten(0, 1).float() for out, _ in parts]
        return MERGES[merge](outs, [lse.flatten() for _, lse in parts])

    scores = SCALE * torch.einsum("ihd,jhd->ihj", q[0].double(), k[0].double())
    expected = torch.einsum("ihj,jhd->ihd", scores.softmax(-1), v[0].double()).flatten(0, 1)
    out, lse = merged((0, 0), (0, 4), (4, 0), (4, 5))
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=2e-3)  # The parts are float16.
    torch.testing.assert_close(lse.double(), scores.logsumexp(-1).flatten(), rtol=0, atol=1e-5)

    out, lse = merged((0, 0), (4, 0))
    assert not out.any()
    assert (lse == (torch.inf if merge == "update" else -torch.inf)).all()


def test_an_lse_with_its_heads_first_is_refused_beside_an_out_with_its_tokens_first():
    q = torch.ones(1, QUERIES, HEADS, WIDTH)
    out, lse = flash_attn.flash_attn_with_kvcache(q, q, q, return_softmax_lse=True)
    with pytest.raises(ValueError, match=r"lses\[0\] has shape"):
        sc.merge([out], [lse])
