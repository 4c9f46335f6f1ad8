"""`splitcore.torch.varlen_attn`, the stand-in for PyTorch's function, which has no CPU kernel."""

import inspect
from itertools import accumulate, pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import splitcore as sc
from reference import assert_accurate
from splitcore._torch.varlen import PYTORCH_HAS_VARLEN
from splitcore.torch import Stats, patch, stats, varlen_attn

pytestmark = pytest.mark.usefixtures("fresh_sdpa_counts")
needs_pytorchs = pytest.mark.skipif(not PYTORCH_HAS_VARLEN, reason="PyTorch has no varlen_attn")

if PYTORCH_HAS_VARLEN:
    from torch.nn.attention import varlen as pytorch

    from splitcore._torch import varlen_stock

    LSE = pytorch.AuxRequest(lse=True)
else:
    LSE = SimpleNamespace(lse=True)

Q_LENS, KV_LENS = [5, 0, 70, 3, 2], [9, 4, 70, 2, 0]


def totals(lens):
    return torch.tensor([0, *accumulate(lens)], dtype=torch.int32)


def call(q_lens=Q_LENS, kv_lens=KV_LENS, kv_heads=4, **options):
    """The positional arguments of a call."""
    q = torch.randn(sum(q_lens), 4, 16, **options)
    k, v = (torch.randn(sum(kv_lens), kv_heads, width, **options) for width in (16, 8))
    return q, k, v, totals(q_lens), totals(kv_lens), max(q_lens), max(kv_lens)


def definition(q, k, v, cu_seq_q, cu_seq_k, *_, window_size=(-1, -1), scale=0.25, seqused_k=None):
    """PyTorch's (out, lse) in float64, one sequence at a time."""
    outs, lses = [], []
    left, right = (torch.inf if side < 0 else side for side in window_size)
    for b, (rows, (first, end)) in enumerate(
        zip(pairwise(cu_seq_q), pairwise(cu_seq_k), strict=True)
    ):
        end = end if seqused_k is None else first + seqused_k[b]
        queries = q[slice(*rows)].double().transpose(0, 1)
        keys, values = (
            x[first:end].double().transpose(0, 1).repeat_interleave(4 // x.shape[1], 0)
            for x in (k, v)
        )
        scores = queries @ keys.mT * scale
        ahead = torch.arange(-scores.shape[2], 0) - torch.arange(-scores.shape[1], 0)[:, None]
        seen = (-left <= ahead) & (ahead <= right)
        is_empty = ~seen.any(-1, keepdim=True)
        scores = scores.masked_fill(~seen, -torch.inf).masked_fill(is_empty, 0)
        outs.append((scores.softmax(-1) * seen @ values).transpose(0, 1))
        lses.append(scores.logsumexp(-1).masked_fill(is_empty[:, 0], torch.inf))
    return torch.cat(outs).float(), torch.cat(lses, 1).float()


def gradients(results, inputs):
    out, lse = results
    return grad(out.sin().sum() + lse[lse.isfinite()].cos().sum(), inputs)


@needs_pytorchs
def test_the_signature_is_pytorchs():
    def described(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    assert described(varlen_attn) == described(pytorch.varlen_attn)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0), (2, 5), (4, -1), (0, 0)])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_results_and_gradients(window, kv_heads):
    arguments = call(kv_heads=kv_heads, requires_grad=True)
    options = {"window_size": window, "scale": 0.3}
    got = varlen_attn(*arguments, **options, enable_gqa=kv_heads != 4, return_aux=LSE)
    expected = definition(*arguments, **options)
    assert_close(got, expected)
    assert_close(*(gradients(x, arguments[:3]) for x in (got, expected)), rtol=1e-4, atol=1e-4)
    assert stats() == Stats(1, {})


def test_float16_is_accurate_and_autocast_does_not_apply():
    arguments = call(dtype=torch.float16)
    with torch.autocast("cpu"):
        out, lse = varlen_attn(*arguments, window_size=(-1, 0), return_aux=LSE)
    result = out.numpy(), lse.masked_fill(lse == torch.inf, -torch.inf).T.numpy()
    options = {"layout": "thd", "q_lens": Q_LENS, "kv_lens": KV_LENS, "mask": sc.Mask.causal()}
    assert out.dtype == torch.float16
    assert_accurate(result, *(x.numpy() for x in arguments[:3]), **options)


def test_tokens_after_the_last_total_are_padding():
    q, k, v, *rest = call()
    padded = [torch.cat([x, x[:3] * torch.nan]).requires_grad_() for x in (q, k, v)]
    out = varlen_attn(*padded, *rest)
    assert torch.equal(out[:-3], varlen_attn(q, k, v, *rest))
    for x in (out, *grad(out.sum(), padded)):
        assert not x[-3:].any()


def test_the_result_has_the_querys_order_in_memory():
    q, k, _, *rest = call()
    heads_first = q.transpose(0, 1).contiguous().transpose(0, 1)
    out = varlen_attn(heads_first, k, k, *rest)
    assert out.stride() == heads_first.stride()
    assert torch.equal(out, varlen_attn(q, k, k, *rest))
    assert varlen_attn(torch.stack([q, q], 1)[:, 0], k, k, *rest).is_contiguous()


@pytest.mark.parametrize(
    ("slots", "used"),
    [
        ([8, 8, 8], [3, 8, 0]),
        ([6, 0, 9], [6, 0, 4]),
        ([5, 2, 7], [1, 2, 6]),
        ([4, 1, 3], [4, 1, 3]),
    ],
)
def test_seqused_k_hides_the_rest_of_each_sequences_slots(slots, used):
    _, k, v, _, cu_seq_k, *_ = arguments = call([2, 1, 3], slots)
    for first, length, end in zip(cu_seq_k, used, cu_seq_k[1:], strict=False):
        k[first + length : end] = v[first + length : end] = torch.nan
    options = {"seqused_k": torch.tensor(used), "window_size": (-1, 0)}
    got = varlen_attn(*arguments, **options, return_aux=LSE)
    assert_close(got, definition(*arguments, **options))


@pytest.mark.parametrize("has_totals", [False, True])
def test_pages(has_totals):
    q, k, v, cu_seq_q, cu_seq_k, *most = arguments = call([1, 4], [8, 8])
    order, used = torch.tensor([2, 0, 3, 1]), torch.tensor([7, 5])
    pools = [x.unflatten(0, (4, 4))[order] for x in (k, v)]
    paged = {"block_table": order.argsort().view(2, 2).int(), "seqused_k": used}
    out = varlen_attn(q, *pools, cu_seq_q, cu_seq_k if has_totals else None, *most, **paged)
    assert_close(out, definition(*arguments, seqused_k=used)[0])


def test_one_split_makes_a_sequence_independent_of_its_batch():
    q, k, v, *_ = arguments = call([1, 1], [20_000, 7000])
    alone = q[:1], k[:20_000], v[:20_000], totals([1]), totals([20_000]), 1, 20_000
    assert torch.equal(varlen_attn(*arguments, num_splits=1)[:1], varlen_attn(*alone, num_splits=1))


def causal_with_lse(*arguments):
    return varlen_attn(*arguments, window_size=(-1, 0), return_aux=LSE)


def test_compiles_whole_for_any_lengths():
    torch.compiler.reset()
    compiled = torch.compile(causal_with_lse, fullgraph=True, dynamic=True, backend="aot_eager")
    for lens, stance in (((Q_LENS, KV_LENS), "default"), (([7, 30], [9, 31]), "fail_on_recompile")):
        arguments = call(*lens, requires_grad=True)
        with torch.compiler.set_stance(stance):
            got = compiled(*arguments)
        expected = definition(*arguments, window_size=(-1, 0))
        assert_close(got, expected)
        assert_close(*(gradients(x, arguments[:3]) for x in (got, expected)), rtol=1e-4, atol=1e-4)
    assert stats() == Stats(2, {})


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_follows_new_totals(strict):
    class Attention(torch.nn.Module):
        def forward(self, *tensors):
            return varlen_attn(*tensors, 9, 9)

    program = torch.export.export(Attention(), call([4, 5], [2, 7])[:5], strict=strict)
    arguments = call([8, 1], [6, 3])
    assert_close(program.module()(*arguments[:5]), definition(*arguments)[0])


def test_gradients_under_a_dispatch_mode():
    arguments = call(requires_grad=True)
    with FlopCounterMode(display=False):
        got = gradients(varlen_attn(*arguments, return_aux=LSE), arguments[:3])
    assert_close(got, gradients(definition(*arguments), arguments[:3]), rtol=1e-4, atol=1e-4)


@needs_pytorchs
def test_the_patch_installs_it_and_other_devices_go_to_pytorch():
    def attend(*arguments):
        return pytorch.varlen_attn(*arguments, return_aux=LSE)

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    arguments = call()
    elsewhere = [x.to("meta") if torch.is_tensor(x) else x for x in arguments]
    with patch():
        for function in (attend, compiled):
            results = function(*arguments)
            assert_close(results, definition(*arguments))
            assert_close(function(*elsewhere), [x.to("meta") for x in results])
    assert pytorch.varlen_attn is varlen_stock.stock
    assert stats() == Stats(2, {"device": 2})


@needs_pytorchs
def test_a_pytorch_with_other_parameters_is_not_patched(monkeypatch):
    monkeypatch.setattr(varlen_stock, "IS_REPLACEABLE", False)
    with patch():
        assert pytorch.varlen_attn is varlen_stock.stock


@needs_pytorchs
@pytest.mark.parametrize(
    ("kv_heads", "options"),
    [(2, {}), (3, {"enable_gqa": True}), (4, {"scale": 0.0}), (4, {"window_size": (1,)})],
)
def test_invalid_calls_raise_pytorchs_errors(kv_heads, options):
    arguments = call(kv_heads=kv_heads)
    with pytest.raises(ValueError, match=r"heads|scale|window_size") as expected:
        pytorch.varlen_attn(*arguments, **options)
    with pytest.raises(expected.type) as raised:
        varlen_attn(*arguments, **options)
    assert str(raised.value) == str(expected.value)


@pytest.mark.parametrize(
    ("reason", "tensors", "options"),
    [
        ("dtype", {"dtype": torch.float64}, {}),
        ("gradients", {"requires_grad": True}, {"seqused_k": torch.tensor(KV_LENS)}),
        ("shape", {}, {}),
    ],
)
def test_a_call_that_nobody_serves_gives_our_reason(reason, tensors, options):
    q, k, v, *rest = call(**tensors)
    with pytest.raises(NotImplementedError, match=f"for the reason '{reason}'"):
        varlen_attn(q, k, v[1:] if reason == "shape" else v, *rest, **options)
    assert stats() == Stats(0, {reason: 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cu_seq_q": [0, 6, 5]}, "cu_seq_q falls from 6 to 5"),
        ({"cu_seq_k": [0, 4, 10]}, "cu_seq_k ends at 10; expected at most the 9"),
        ({"cu_seq_k": [0, 9]}, "cu_seq_k has 2 entries; expected 3"),
        ({"seqused_k": [4]}, "seqused_k has 1 entries; expected 2"),
        ({"seqused_k": [5, 1]}, r"seqused_k\[0\] is 5; expected at most the 4"),
        ({"seqused_k": [-1, 1]}, "seqused_k holds -1"),
    ],
)
def test_bad_lengths_are_named(changes, message):
    lengths = {"cu_seq_q": [0, 2, 6], "cu_seq_k": [0, 4, 9]} | changes
    tensors = {name: torch.tensor(values) for name, values in lengths.items()}
    with pytest.raises(ValueError, match=message):
        varlen_attn(*call([2, 4], [4, 5])[:3], **tensors, max_q=4, max_k=5)
    assert stats() == Stats(0, {})


@needs_pytorchs
@pytest.mark.parametrize("strict", [False, True])
def test_a_patch_leaves_export_to_pytorch(strict):
    class Attention(torch.nn.Module):
        def forward(self, *tensors):
            return pytorch.varlen_attn(*tensors, 9, 9)

    with patch():
        program = torch.export.export(Attention(), call([4, 5], [2, 7])[:5], strict=strict)
    assert "torch_attn._varlen_attn" in str(program.graph)
    assert stats() == Stats(0, {"tracing": 1})


@pytest.mark.parametrize("window", [(None, 0), (3.5, 0)])
def test_a_window_of_other_things_than_integers_is_not_served(window):
    with pytest.raises((NotImplementedError, RuntimeError, TypeError)):
        varlen_attn(*call(), window_size=window)
    assert stats().served == 0
