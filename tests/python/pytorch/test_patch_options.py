"""`patch(compute=, batch_invariant=)`: the options reach every served call, and no training."""

import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import grad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import splitcore as sc
import splitcore.torch
from splitcore._torch import sdpa as sdpa_module
from splitcore.torch import Stats, patch, stats, unpatch, varlen_attn

stock = functional.scaled_dot_product_attention
int8 = partial(patch, compute="int8")
pytestmark = pytest.mark.usefixtures("fresh_sdpa_counts")

torch.manual_seed(0)
PREFILL = torch.randn(3, 1, 2, 128, 32).unbind()
# So many keys that a plan cuts them, and cuts them elsewhere under `batch_invariant`.
DECODE = torch.randn(1, 1, 1, 32), *torch.randn(2, 1, 1, 20_000, 32)
CASES = {
    "int8": ({"compute": "int8"}, PREFILL),
    "batch_invariant": ({"batch_invariant": True}, DECODE),
}
needs_int8 = pytest.mark.skipif(
    torch.equal(sc.attention(*PREFILL), sc.attention(*PREFILL, compute="int8")),
    reason="this instruction set computes the 8-bit mode exactly",
)


def sdpa(*arguments, **options):
    return functional.scaled_dot_product_attention(*arguments, **options)


def varlen(q, k, v):
    totals = [torch.tensor([0, x.shape[2]]) for x in (q, k)]
    out = varlen_attn(*(x[0].transpose(0, 1) for x in (q, k, v)), *totals, 1, 1)
    return out.transpose(0, 1)[None]


def flex(q, k, v):
    return splitcore.torch.flex_attention(q, k, v)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def learned(tensors):
    return [x.clone().requires_grad_() for x in tensors]


ROUTES = {
    "fast path": lambda: sdpa,
    "three axes": lambda: lambda *qkv: sdpa(*(x[0] for x in qkv))[None],
    "five axes": lambda: lambda *qkv: sdpa(*(x[None] for x in qkv))[0],
    "compiled": lambda: compiled(sdpa),
    "flex": lambda: flex,
    "varlen": lambda: varlen,
    "compiled varlen": lambda: compiled(varlen),
}


@pytest.mark.parametrize("case", [pytest.param("int8", marks=needs_int8), "batch_invariant"])
@pytest.mark.parametrize("route", ROUTES)
def test_calls_follow_the_options_of_the_latest_patch(route, case):
    (options, inputs), function = CASES[case], ROUTES[route]()
    default, changed = sc.attention(*inputs), sc.attention(*inputs, **options)
    assert not torch.equal(default, changed)
    with patch(**options):
        assert torch.equal(function(*inputs), changed)
        with patch():
            assert torch.equal(function(*inputs), default)
        assert torch.equal(function(*inputs), changed)
    assert stats() == Stats(3, {})
    assert torch.equal(splitcore.torch.scaled_dot_product_attention(*inputs), default)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_int8_serves_parameters_while_gradients_are_off(mode):
    with int8(), mode():
        assert torch.equal(sdpa(*learned(PREFILL)), sc.attention(*PREFILL, compute="int8"))


def test_the_options_keep_the_fast_path(monkeypatch):
    monkeypatch.delattr(sdpa_module, "attend")
    with patch("int8", True):
        sdpa(*PREFILL)
    assert stats() == Stats(1, {})


@pytest.mark.parametrize("route", ["fast path", "compiled", "flex", "varlen", "compiled varlen"])
def test_batch_invariant_reaches_calls_with_gradients(route):
    inputs = learned(DECODE)
    with patch(batch_invariant=True):
        out = ROUTES[route]()(*inputs)
    expected = sc.attention(*inputs, batch_invariant=True)
    assert torch.equal(out, expected)
    assert_close(grad(out.sum(), inputs), grad(expected.sum(), inputs))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"compute": "fp8"}, ValueError),
        ({"compute": None}, ValueError),
        ({"batch_invariant": "no"}, TypeError),
    ],
)
def test_bad_options_are_refused_with_nothing_patched(options, error):
    with pytest.raises(error, match=f"^{next(iter(options))} is .*; expected"):
        patch(**options)
    assert functional.scaled_dot_product_attention is stock


def test_a_patch_with_options_can_be_pickled_and_undone():
    int8()
    function = pickle.loads(pickle.dumps(functional.scaled_dot_product_attention))
    unpatch()
    assert torch.equal(function(*PREFILL), sc.attention(*PREFILL))


def results(run, forward=nullcontext, backward=nullcontext, inputs=PREFILL):
    """The result of `run` and its gradients, with each pass in a context of its own."""
    torch.manual_seed(0)
    inputs = learned(inputs)
    with forward():
        out = run(*inputs)
    with backward():
        out.square().sum().backward()
    return out, [x.grad for x in inputs]


class Recompute(torch.autograd.Function):
    """Checkpointing that is not PyTorch's."""

    @staticmethod
    def forward(ctx, layer, *inputs):
        ctx.layer, ctx.inputs, ctx.state = layer, inputs, torch.get_rng_state()
        return layer(*inputs)

    @staticmethod
    def backward(ctx, d_out):
        torch.set_rng_state(ctx.state)
        with torch.enable_grad():
            return None, *grad(ctx.layer(*ctx.inputs), ctx.inputs, d_out)


WRAPPERS = {
    "plain": lambda layer, *inputs: layer(*inputs),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "own": Recompute.apply,
}


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_training_under_int8_is_pytorchs(wrapper, dropout):
    layer = partial(sdpa, dropout_p=dropout)
    expected = results(layer)
    with int8():
        assert_close(results(partial(WRAPPERS[wrapper], layer)), expected, rtol=0, atol=0)
    assert stats().served == 0
    assert "gradients" in stats().passed_on


def test_dropout_under_int8_goes_to_pytorch():
    with int8():
        sdpa(*PREFILL, dropout_p=0.5)
    assert stats() == Stats(0, {"dropout": 1})


@pytest.mark.parametrize("route", ["compiled", "flex", "varlen", "compiled varlen"])
def test_training_under_int8_is_exact_on_the_other_routes(route):
    function = ROUTES[route]()
    for run in (function, partial(WRAPPERS["reentrant"], function)):
        assert_close(results(run, int8), results(stock), rtol=1e-4, atol=1e-4)


@needs_int8
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_both_runs_agree_on_a_call_that_needs_no_gradient(wrapper):
    def layer(*weights):
        return sdpa(*PREFILL) * sum(weights)

    # The gradient comes from the second run, and `frozen` from the first.
    ones = [torch.ones(1, 2, 128, 32)]
    with int8():
        frozen, (d_weight,) = results(partial(WRAPPERS[wrapper], layer), inputs=ones)
    assert_close(d_weight, 2 * frozen.square(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("wrapper", ["reentrant", "not reentrant"])
@pytest.mark.parametrize(("forward", "backward"), [(patch, int8), (int8, patch)])
def test_a_checkpoint_reruns_with_the_options_of_its_forward_pass(forward, backward, wrapper):
    layer = partial(sdpa, dropout_p=0.3)
    got = results(partial(WRAPPERS[wrapper], layer), forward, backward)
    assert_close(got, results(layer, forward), rtol=0, atol=0)


def test_symbolic_tracing_works_in_the_8_bit_mode():
    with int8():
        traced = torch.fx.symbolic_trace(lambda x: functional.scaled_dot_product_attention(x, x, x))
    assert_close(traced(PREFILL[0]), stock(*[PREFILL[0]] * 3))
