"""Programs that train with PyTorch's attention, and must go on working under `patch()`."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import grad
from torch.nn import functional
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from splitcore.torch import Stats, patch, stats
from splitcore.torch import scaled_dot_product_attention as ours

stock = functional.scaled_dot_product_attention
count_flops = partial(FlopCounterMode, display=False)
RARELY = 1e-12  # A dropout that drops nothing, but makes PyTorch take its unfused path.
pytestmark = pytest.mark.usefixtures("fresh_sdpa_counts")


def qkv():
    return [torch.randn(2, 4, 9, 8, requires_grad=True) for _ in range(3)]


def layer(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v, dropout_p=0.3)


def gradients(run, forward=nullcontext, backward=nullcontext):
    """The gradients of `run`, with each pass in a context of its own."""
    torch.manual_seed(0)
    inputs = qkv()
    with forward():
        loss = run(*inputs).square().sum()
    with backward():
        loss.backward()
    return [x.grad for x in inputs]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("forward", "backward"), [(patch, nullcontext), (nullcontext, patch)])
def test_a_checkpoint_reruns_the_function_of_its_forward_pass(
    forward, backward, depth, use_reentrant
):
    run = layer
    for _ in range(depth):
        run = partial(checkpoint, run, use_reentrant=use_reentrant)
    assert_close(gradients(run, forward, backward), gradients(layer, forward))


def test_a_checkpoint_that_is_older_than_the_first_patch():
    program = """
import torch, splitcore.torch
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
x = torch.randn(1, 2, 9, 8, requires_grad=True)
layer = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.3)
loss = sum(checkpoint(layer, x, use_reentrant=each).sum() for each in (False, True))
splitcore.torch.patch()
loss.backward()
assert splitcore.torch.stats().served == 0
layer(x)
assert splitcore.torch.stats().served == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_reruns_a_direct_call_on_splitcore(use_reentrant):
    direct = partial(ours, dropout_p=0.3)
    run = partial(checkpoint, direct, use_reentrant=use_reentrant)
    assert_close(gradients(run, backward=patch), gradients(direct))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    ("forward", "backward"), [(count_flops, nullcontext), (nullcontext, count_flops)]
)
def test_a_dispatch_mode_around_one_pass_of_a_checkpoint(forward, backward, use_reentrant):
    run = partial(checkpoint, layer, use_reentrant=use_reentrant)
    with patch():
        assert_close(gradients(run, forward, backward), gradients(layer, forward))


def test_selective_checkpointing_goes_to_pytorch_in_both_runs():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    run = partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)
    assert_close(gradients(run, patch), gradients(layer))
    assert stats().served == 0


def test_other_checkpointing_is_served_in_both_runs_under_a_lasting_patch():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.inputs, ctx.state = inputs, torch.get_rng_state()
            return layer(*inputs)

        @staticmethod
        def backward(ctx, d_out):
            torch.set_rng_state(ctx.state)
            with torch.enable_grad():
                return grad(layer(*ctx.inputs), ctx.inputs, d_out)

    with patch():
        assert_close(gradients(Recompute.apply), gradients(layer))
    assert stats() == Stats(3, {})


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_compiles_to_one_graph(use_reentrant):
    def run(q, k, v):
        return checkpoint(layer, q, k, v, use_reentrant=use_reentrant)

    torch.compiler.reset()
    q, k, v = qkv()
    with patch():
        total = torch.compile(run, backend="aot_eager", fullgraph=True)(q, k, v).sum()
    total.backward()
    # The result is linear in v, so this holds only if both passes dropped the same weights.
    assert_close((v.grad * v).sum(), total, atol=1e-4, rtol=0)
    assert stats().served


@pytest.mark.parametrize("learns_mask", [False, True])
def test_inputs_may_be_overwritten_where_pytorch_would_not_fuse(learns_mask):
    def run(attend):
        torch.manual_seed(0)
        leaves = [*qkv(), torch.randn(9, 9, requires_grad=learns_mask)]
        q, k, v, mask = (x.clone() for x in leaves)
        out = attend(q, k, v, mask, RARELY)
        for x in q, k, mask:
            x.detach().zero_()
        return grad(out.square().sum(), [x for x in leaves if x.requires_grad])

    assert_close(run(ours), run(stock))
    assert stats() == Stats(1, {})


def test_an_input_with_repeated_elements_gets_a_gradient_for_each():
    q, _, v = qkv()
    k = torch.randn(1, 4, 9, 8).expand(2, -1, -1, -1).requires_grad_()
    mask = torch.randn(1, 9).expand(9, -1).requires_grad_()
    assert_close(*(grad(f(q, k, v, mask, RARELY).square().sum(), (k, mask)) for f in (ours, stock)))


@pytest.mark.parametrize("learns_mask", [False, True])
def test_layers_share_one_copy_of_a_mask_until_it_changes(learns_mask):
    inputs, mask = qkv(), torch.randn(9, 9, requires_grad=learns_mask)

    def saved_mask(out):
        attention = out.grad_fn.next_functions[0][0]
        return next(x for x in attention.saved_tensors if x is not None and x.shape == (9, 9))

    outs = [ours(*inputs, mask[:], RARELY) for _ in range(2)]
    mask.detach().numpy()[0, 0] += 1
    outs.append(ours(*inputs, mask, RARELY))
    first, second, third = map(saved_mask, outs)
    assert mask.data_ptr() != first.data_ptr() == second.data_ptr() != third.data_ptr()
    assert torch.equal(third, mask)


def test_arriving_gradients_that_are_not_plain_memory():
    inputs, a, b = qkv(), torch.randn(2, 4, 9, 8), torch.randn(2, 4, 9, 8)
    both = grad(ours(*inputs), inputs, TwoTensor(a, b))
    assert_close([x.a for x in both], grad(stock(*inputs), inputs, a))
    assert_close([x.b for x in both], grad(stock(*inputs), inputs, b))
    zeros = grad(ours(*inputs), inputs, torch._efficientzerotensor(a.shape))
    assert not any(x.clone().any() for x in zeros)
