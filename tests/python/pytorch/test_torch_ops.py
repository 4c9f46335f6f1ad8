"""`torch.ops.splitcore`."""

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import splitcore as sc
import splitcore.torch
from reference import assert_accurate

ops = torch.ops.splitcore
torch.manual_seed(0)
Q, K, V = torch.randn(2, 4, 3, 8), torch.randn(2, 2, 7, 8), torch.randn(2, 2, 7, 5)
BAND = {"left": 2, "right": 0, "align": "top_left", "offset": 1, "prefix": 1}
MASKS = {"tree": torch.randn(1, 3, 3) > 0, "keep": torch.randn(2, 1, 3, 7) > -1}
TERMS = {
    "scale": 0.3,
    "bias": torch.randn(3, 7),
    "softcap": 2.0,
    "alibi_slopes": torch.rand(4),
    "sinks": torch.randn(4),
}
LENS = {"q_lens": torch.tensor([2, 1]), "kv_lens": torch.tensor([4, 6])}
STARTS = {"q_starts": torch.tensor([1, 0]), "kv_starts": torch.tensor([3, 1])}
PAGES = {"layout": "thd", "page_table": torch.tensor([[1], [0]]), "batch_invariant": True}

# Operands, the mask's fields, and the other keywords.
CALLS = {
    "plain": ((Q, K, V), {}, {}),
    "masked": ((Q, K, V), BAND | MASKS, TERMS),
    "padded": ([x.transpose(1, 2) for x in (Q, K, V)], {}, {"layout": "bshd"} | LENS | STARTS),
    "paged": ((Q[0].transpose(0, 1), K.transpose(1, 2), V.transpose(1, 2)), {}, LENS | PAGES),
}


def as_numpy(fields):
    return {name: x.numpy() if torch.is_tensor(x) else x for name, x in fields.items()}


def learned(values):
    """Copies of the floating-point tensors in `values`, which require gradients."""

    def copy(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.detach().clone().requires_grad_() if is_float else x

    return tree_map(copy, values)


def assert_gradients_of_whole(result, q, k, v):
    """Checks the gradients through `result` against those of unmasked attention in float64."""
    keys, values = (x.double().repeat_interleave(2, 1) for x in (k, v))
    scores = q.double() @ keys.mT / 8**0.5
    expected = scores.softmax(-1) @ values, scores.logsumexp(-1)
    d_result = [torch.randn_like(x) for x in result]
    assert_close(grad(result, (q, k, v), d_result), grad(expected, (q, k, v), d_result))


@pytest.mark.parametrize("name", CALLS)
def test_attention_passes_opcheck_and_is_accurate(name):
    operands, mask, options = CALLS[name]
    if "page_table" in options:
        torch.library.opcheck(ops.attention, operands, mask | options)
    else:
        terms = {name: learned(x) for name, x in options.items() if name in ("bias", "sinks")}
        dropout = {"dropout": 0.3, "seed": torch.tensor(-5)} if mask else {}
        torch.library.opcheck(ops.attention, learned(operands), mask | options | terms | dropout)
    result = [x.numpy() for x in ops.attention(*operands, **mask, **options)]
    arrays = [x.numpy() for x in operands]
    assert_accurate(result, *arrays, mask=sc.Mask(**as_numpy(mask)), **as_numpy(options))


def test_wider_results_merge_and_split_pass_opcheck():
    rounded = [x.bfloat16() for x in (Q, K, V)]
    torch.library.opcheck(ops.attention, learned(rounded), {"out_dtype": torch.float32})
    out, lse = ops.attention(*rounded)
    torch.library.opcheck(
        ops.merge, learned(([out.transpose(0, 1)] * 2, [lse.transpose(0, 1)] * 2))
    )
    torch.library.opcheck(ops.split, (learned(K.mT), [2, 0, -1], -1))
    torch.library.opcheck(ops.split, (K, [2]))


def in_two_parts(q, k, v):
    sizes = [k.shape[2] // 2, -1]
    halves = zip(ops.split(k, sizes, 2), ops.split(v, sizes, 2), strict=True)
    parts = [ops.attention(q, *half) for half in halves]
    return ops.merge([out for out, _ in parts], [lse for _, lse in parts])


def whole_and_in_parts(q, k, v):
    """Only the first result has gradients: for the second's, Inductor would compile C++, slowly."""
    return ops.attention(q, k, v), in_two_parts(q.detach(), k.detach(), v.detach())


@pytest.mark.parametrize(
    ("backend", "function"),
    [("inductor", whole_and_in_parts), ("aot_eager", lambda *inputs: [in_two_parts(*inputs)])],
)
def test_compile_for_any_length(backend, function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for keys, stance in ((7, "default"), (20, "fail_on_recompile")):
        inputs = learned((Q, torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 5)))
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs)
        assert_gradients_of_whole(results[0], *inputs)
        arrays = [x.detach().numpy() for x in inputs]
        assert_accurate([x.detach().numpy() for x in results[-1]], *arrays)


def test_gradients_in_a_plain_call_and_under_a_dispatch_mode():
    inputs = learned((Q, K, V))
    assert_gradients_of_whole(in_two_parts(*inputs), *inputs)
    with FlopCounterMode(display=False):
        assert_gradients_of_whole(in_two_parts(*inputs), *inputs)
        (d_q,) = grad(ops.attention(*inputs)[0].sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        d_q.sum().backward()


def test_a_seed_is_that_of_attention():
    out, _ = ops.attention(Q, K, V, dropout=0.5, seed=torch.tensor(-1))
    assert torch.equal(out, sc.attention(Q, K, V, dropout=0.5, seed=2**64 - 1))
    with pytest.raises(TypeError, match="expected one int64"):
        ops.attention(Q, K, V, dropout=0.5, seed=torch.tensor(1.0))


def test_compiled_dropout_differs_between_calls_and_agrees_between_passes():
    def attend(v):
        return ops.attention(Q, K, v, dropout=0.5)[0]

    def thrice(v):
        return attend(v), attend(v), checkpoint(attend, v, use_reentrant=False)

    # With these values the result is the weights, and v's gradient is their sum over the rows.
    v = learned(torch.eye(7).expand(2, 2, 7, 7))
    compiled = torch.compile(thrice, fullgraph=True, backend="aot_eager_decomp_partition")
    weights = [*compiled(v), *compiled(v)]
    assert len({x.detach().numpy().tobytes() for x in weights}) == 6
    (d_v,) = grad(sum(weights).sum(), v)
    assert_close(d_v[..., 0], sum(weights).view(2, 2, 6, 7).sum(2))
    with torch.inference_mode():
        assert len({x.numpy().tobytes() for x in compiled(v)}) == 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.attention(Q, Q, Q, alibi_slopes=x[0, :, 0, 0]), "alibi_slopes requires"),
        (lambda x: ops.attention(x, Q, Q, page_table=PAGES["page_table"], **LENS), "page_table"),
    ],
)
def test_what_has_no_gradient_is_refused_compiled_or_not(call, message):
    x = learned(Q)
    for function in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        with pytest.raises((ValueError, RuntimeError), match=message):
            function(x)
