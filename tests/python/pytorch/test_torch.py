"""`splitcore.torch`: the stand-in for PyTorch's attention, its patch and its counts."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import grad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close

from rounded_weights import assert_within_rounding
from splitcore.torch import Stats, patch, stats, unpatch
from splitcore.torch import scaled_dot_product_attention as ours

stock = functional.scaled_dot_product_attention
pytestmark = pytest.mark.usefixtures("fresh_sdpa_counts")


def qkv(queries=3, keys=5, width=8, dtype=torch.float32):
    return [torch.randn(2, 4, tokens, width, dtype=dtype) for tokens in (queries, keys, keys)]


def through_functional(*arguments, **options):
    return functional.scaled_dot_product_attention(*arguments, **options)


def definition(
    q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, factors=1, **_
):
    """Attention in float64, from plain matrix products. `factors` multiply the weights."""
    q, k, v = q.double(), k.double(), v.double()
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = scores.where(attn_mask, -torch.inf) if is_bool else scores + attn_mask
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    return (scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) * factors) @ v


def assert_serves(q, k, v, **options):
    """Checks that we serve the call, and that the result is accurate.

    Besides its rounding, the result may have the error of summing in float32.
    """
    stats(reset=True)
    out = ours(q, k, v, **options)
    assert stats() == Stats(1, {})
    assert out.dtype == q.dtype
    expected, magnitudes = (definition(q, k, values, **options) for values in (v, v.abs()))
    slack = 1e-5 * max(1, float(v.abs().max()) if v.numel() else 0)
    assert_within_rounding(out, expected, magnitudes, slack)
    return out


def assert_trains(q, k, v, **options):
    """Checks that we serve the call with gradients, and that they and the result are accurate.

    With dropout, a first call from the same state of the generator shows which weights are kept.
    """
    inputs = [x for x in (q, k, v, options.get("attn_mask")) if x is not None and x.requires_grad]
    factors = 1
    if dropout := options.get("dropout_p"):
        identity = torch.eye(k.shape[-2], dtype=v.dtype).expand(*v.shape[:-1], -1)
        with torch.random.fork_rng([]), torch.no_grad():
            factors = (ours(0 * q, k, identity, **options) != 0).double() / (1 - dropout)
    stats(reset=True)
    out = ours(q, k, v, **options)
    assert stats() == Stats(1, {})
    expected, d_out = definition(q, k, v, **options, factors=factors), torch.randn_like(out)
    got = [out, *grad(out, inputs, d_out)]
    exact = [expected.to(out.dtype), *grad(expected, inputs, d_out.double())]
    # The gradients of q and k are sums of products of two inputs, which may cancel. Rounding the
    # result changes each product by up to an ulp.
    largest = max(float(x.detach().abs().max()) for x in (q, k, v) if x.numel())
    eps = max(torch.finfo(q.dtype).eps, 1e-5)
    assert_close(got, exact, rtol=2 * eps, atol=eps * max(largest, 2) ** 2)
    return out


def assert_passes_on(reason, arguments, options):
    stats(reset=True)
    results = []
    for function in (ours, stock):
        torch.manual_seed(0)
        results.append(function(*arguments, **options))
    assert_close(*results, rtol=0, atol=0, equal_nan=True)
    assert stats() == Stats(0, {reason: 1})


def moving_strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


@st.composite
def calls(draw):
    def some_ones(shape):
        return [1 if draw(st.integers(0, 4)) == 0 else size for size in shape]

    def tensor(shape):
        order = [*draw(st.permutations(range(len(shape) - 1))), len(shape) - 1]
        stored = torch.randn([shape[axis] for axis in order], dtype=dtype)
        return stored.permute(np.argsort(order).tolist())

    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
    leading = draw(st.sampled_from([[], [6], [2, 6], [2, 6], [3, 2, 6], [2, 1, 3, 6]]))
    queries, keys = draw(st.integers(1, 9)), draw(st.integers(1, 9))
    grouped = bool(leading) and draw(st.booleans())
    axes = [leading] * 3
    if draw(st.booleans()):
        ranks = st.integers(0, len(leading) - grouped)
        axes = [some_ones(leading[draw(ranks) :]) for _ in range(3)]
    if grouped:
        kv_heads = draw(st.sampled_from([(1, 1), (2, 2), (3, 3), (2, 3), (6, 1)]))
        axes = [[*each[:-1], heads] for each, heads in zip(axes, (6, *kv_heads), strict=True)]
    rows = [(queries, 8), (keys, 8), (keys, draw(st.sampled_from([8, 8, 5])))]
    q, k, v = (tensor([*each, *row]) for each, row in zip(axes, rows, strict=True))

    options = {"enable_gqa": grouped, "scale": draw(st.sampled_from([None, 0.2, -1, 0]))}
    kind = draw(st.sampled_from([None, "causal", torch.bool, torch.float32, dtype]))
    if kind == "causal":
        options["is_causal"] = True
    elif kind is not None:
        k_axes = [*axes[1][:-1], 6] if grouped else axes[1]
        scores = [*torch.broadcast_shapes(axes[0], k_axes), queries, keys]
        noise = torch.randn(some_ones(scores[draw(st.integers(0, len(scores) - 2)) :]))
        additive = noise.masked_fill(noise < -0.5, -torch.inf)
        options["attn_mask"] = noise > -0.5 if kind is torch.bool else additive.to(kind)
    return q, k, v, options


@settings(max_examples=250)
@given(calls())
def test_every_broadcast_form_has_pytorchs_values_and_strides(call):
    q, k, v, options = call
    out = assert_serves(q, k, v, **options)
    assert moving_strides(out) == moving_strides(stock(q, k, v, **options))


@settings(max_examples=150)
@given(calls(), st.sets(st.integers(0, 3), min_size=1), st.sampled_from([0, 0, 0.25]))
def test_every_broadcast_form_has_gradients_and_pytorchs_strides(call, learned, dropout):
    q, k, v, options = call
    for x in [(q, k, v, options.get("attn_mask"))[index] for index in learned]:
        (x if x is not None and x.is_floating_point() else q).requires_grad_()
    out = assert_trains(q, k, v, dropout_p=dropout, **options)
    assert moving_strides(out) == moving_strides(stock(q, k, v, dropout_p=dropout, **options))


@pytest.mark.parametrize("leading", [(2, 4), (4,)])
def test_the_result_is_contiguous_where_the_fused_kernel_is_turned_off(leading):
    q = torch.randn(5, *leading, 8).movedim(0, -2)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert assert_serves(q, q, q).stride() == stock(q, q, q).stride()
        assert assert_trains(q.requires_grad_(), q, q).stride() == stock(q, q, q).stride()


def opinfo_samples(name, dtype):
    # The import would freeze torch.backends' flags and load a Hypothesis profile with few examples.
    with mock.patch.object(torch.backends, "disable_global_flags"):
        from torch.testing._internal.common_methods_invocations import op_db

    settings.load_profile("seeded")
    assert not torch.backends.flags_frozen()
    (info,) = [info for info in op_db if info.name == name and not info.variant_test_name]
    return [((s.input, *s.args), s.kwargs) for s in info.reference_inputs("cpu", dtype)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_opinfo_attention_samples(dtype):
    samples = opinfo_samples("nn.functional.scaled_dot_product_attention", dtype)
    assert {bool(options["dropout_p"]) for _, options in samples} == {False, True}
    for arguments, options in samples:
        if dtype is torch.float64:
            assert_passes_on("dtype", arguments, options)
            continue
        assert_trains(*[x.detach().requires_grad_() for x in arguments], **options)
        if not options["dropout_p"]:
            out = assert_serves(*arguments, **options)
            # The samples reach 9, and PyTorch rounds 16-bit weights.
            slack = 9 * max(2 * torch.finfo(dtype).eps, 1e-5)
            assert_close(out, stock(*arguments, **options), rtol=0, atol=slack)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64, torch.complex128]
)
def test_opinfo_split_samples(dtype):
    samples = opinfo_samples("split_with_sizes", dtype)
    assert samples
    for arguments, options in samples:
        pieces = torch.ops.splitcore.split(*arguments, **options)
        assert_close(pieces, torch.split_with_sizes(*arguments, **options), rtol=0, atol=0)
        assert all(piece.is_contiguous() and piece._base is None for piece in pieces)


@pytest.mark.parametrize("shape", [(), (5,)])
def test_masks_of_few_axes(shape):
    assert_serves(*qkv(), attn_mask=torch.randn(shape))
    assert_serves(*(x[0] for x in qkv()), attn_mask=torch.randn(shape) > 0)
    assert_trains(*qkv(), attn_mask=torch.randn(shape, requires_grad=True))


@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.float32).min])
def test_rows_that_see_nothing_are_as_pytorch_gives_them(hidden, queries):
    q, k, v = qkv(queries)
    mask = torch.full((queries, 5), True if hidden is False else 0.0)
    mask[1] = mask[2, :2] = hidden
    assert_close(ours(q, k, v, mask), stock(q, k, v, mask))
    assert stats() == Stats(1, {})


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (3, 0)])
def test_no_tokens(queries, keys):
    assert_serves(*qkv(queries, keys))
    assert_serves(*(x[0] for x in qkv(queries, keys)), is_causal=True)
    assert_trains(*(x.requires_grad_() for x in qkv(queries, keys)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_inputs_and_mask(dtype):
    q, k, v = qkv()
    mask = 8 * torch.randn(3, 5)
    with torch.autocast("cpu", dtype):
        out = ours(q, k.to(dtype), v, mask)
        assert stock(q, k.to(dtype), v, mask).dtype == out.dtype
        assert ours(q.double(), k.double(), v.double()).dtype == torch.float64
    assert stats() == Stats(1, {"dtype": 1})
    assert torch.equal(out, ours(*(x.to(dtype) for x in (q, k, v, mask))))


Q, K, V = qkv()
KEEP = torch.ones(3, 5, dtype=torch.bool)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        pytest.param(
            (Q, K, V, KEEP),
            {"is_causal": True},
            marks=pytest.mark.skipif(torch.__version__ < "2.16", reason="2.6 accepts this call"),
        ),
        ((Q, K, V, KEEP[None]), {"is_causal": True}),
        ((Q, K, V), {"is_causal": 1}),
        ((Q, K, V), {"dropout_p": None}),
        ((Q, K, V), {"dropout_p": 1.5}),
        ((Q, K, V), {"scale": "1"}),
        ((Q, K, V, KEEP.long()), {}),
        ((Q, K, V, KEEP.bfloat16()), {}),
        ((Q, K, V, KEEP[:, :4]), {}),
        ((Q, K, V, KEEP[None, None, None]), {}),
        ((Q[:1], K[:1], V, KEEP.expand(2, 4, 3, 5)), {}),
        ((Q, K.half(), V), {}),
        ((Q, K[..., :4], V), {}),
        ((Q, K, V[:, :, :4, :4]), {}),
        ((Q, K[:, :2], V[:, :2]), {}),
        ((Q, K, V[:, :2]), {}),
        ((Q, K[:, :3], V[:, :3]), {"enable_gqa": True}),
        ((Q[:, :1], K, V), {"enable_gqa": True}),
        ((Q, K[0, 0], V[0, 0]), {"enable_gqa": True}),
        ((Q[0, 0, 0], K, V), {}),
        ((Q.numpy(), K, V), {}),
        ((Q, None, V), {}),
    ],
)
def test_invalid_calls_raise_pytorchs_errors(arguments, options):
    with pytest.raises((RuntimeError, TypeError, IndexError)) as expected:
        stock(*arguments, **options)
    with pytest.raises(expected.type) as raised:
        ours(*arguments, **options)
    assert str(raised.value) == str(expected.value)
    assert stats() == Stats(0, {})


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("reason", "arguments", "options"),
    [
        ("dropout", (Q, K, V), {"dropout_p": 1.0}),
        ("dtype", qkv(dtype=torch.float64), {}),
        ("device", [x.to("meta") for x in (Q, K, V)], {}),
        ("tensor subclass", (Q, K, V.as_subclass(Subclass)), {}),
        ("shape", qkv(width=1025), {}),
        ("shape", (Q[..., :0], K[..., :0], V), {}),
        pytest.param(
            "shape",
            (Q[:, :0], K[:, :0], V[:, :0]),
            {},
            marks=pytest.mark.skipif(torch.__version__ < "2.16", reason="2.11 divides by zero"),
        ),
        ("shape", (Q[:, :0], K[:, :0], V[:, :0, :, :4]), {}),
        ("arguments", (Q, K, V), {"scale": torch.tensor(0.5)}),
        ("arguments", (Q, K, V), {"scale": 1e39}),
    ],
)
def test_passes_on_what_we_do_not_offer(reason, arguments, options):
    assert_passes_on(reason, arguments, options)


@pytest.mark.parametrize("learned", range(4))
def test_a_parameter_has_first_second_and_batched_derivatives(learned):
    arguments = [*qkv(), torch.randn(3, 5)]
    x = arguments[learned] = torch.nn.Parameter(arguments[learned])
    d_outs = torch.randn(2, 2, 4, 3, 8)

    def derivatives(out):
        (first,) = grad(out.sin().sum(), x, create_graph=True)
        batched = grad(out, x, d_outs, retain_graph=True, is_grads_batched=True)
        return first, batched, grad(first.square().sum(), x)

    expected = derivatives(definition(*arguments).float())
    assert_close(derivatives(ours(*arguments)), expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_close(ours(*arguments), stock(*arguments))
    assert stats() == Stats(2, {})


def test_tokens_before_heads_are_not_copied_in_either_pass():
    stored = [torch.randn(2, 5, 4, 8, requires_grad=True) for _ in range(3)]
    with torch.profiler.profile() as profile:
        out = ours(*(x.transpose(1, 2) for x in stored)).transpose(1, 2)
        found = grad(out, stored, torch.ones(2, 5, 4, 8))
    assert all(x.is_contiguous() for x in (out, *found))
    assert "aten::copy_" not in {event.name for event in profile.events()}


def test_what_pytorch_lets_a_program_overwrite_before_the_backward_pass():
    q = Q.clone().requires_grad_()
    found = []
    for function in (ours, stock):
        keep = KEEP.tril()
        total = function(q, K, V, keep).sum() + function(q, K, V[..., :4]).mul_(2).sum()
        keep.fill_(True)
        found.append(grad(total, q))
    assert_close(*found)


def test_a_patched_layer_trains_under_autocast():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0)
    x, d_out = torch.randn(2, 5, 3, 16)

    def gradients():
        with torch.autocast("cpu"):
            return grad(layer(x), list(layer.parameters()), d_out)

    expected = gradients()
    with patch():
        assert_close(gradients(), expected, rtol=0.05, atol=0.05)
    assert stats() == Stats(1, {})


@pytest.mark.filterwarnings("ignore")
def test_forward_gradients_and_nested_tensors_come_from_pytorch():
    q, k, v = (x[0, 0] for x in qkv())
    assert_close(*(torch.func.jvp(f, (q, k, v), (q, k, v)) for f in (ours, stock)))
    nested = torch.nested.nested_tensor([Q[0], K[0]])
    assert_close(*(f(nested, nested, nested).unbind() for f in (ours, stock)))
    assert stats() == Stats(0, {"gradients": 1, "layout": 1})


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "record",
    [
        lambda module: torch.jit._trace.trace(module, (Q, K, V), check_trace=False),
        lambda module: make_fx(module)(Q, K, V),
        lambda module: torch.export.export(module, (Q, K, V), strict=False).module(),
        lambda module: torch.export.export(module, (Q, K, V), strict=True).module(),
        torch.fx.symbolic_trace,
        torch.vmap,
    ],
    ids=["trace", "make_fx", "export", "strict export", "symbolic_trace", "vmap"],
)
def test_tracers_record_pytorchs_operator(record):
    other = qkv()
    with patch():
        assert_close(record(Attention())(*other), stock(*other, is_causal=True))
    assert stats().served == 0


@pytest.mark.parametrize("make_bias", [causal_upper_left, causal_lower_right])
def test_causal_bias_objects(make_bias):
    bias = make_bias(3, 5)
    expected = definition(Q, K, V, KEEP.tril(2 if make_bias is causal_lower_right else 0)).float()
    compiled = torch.compile(through_functional, fullgraph=True, backend="aot_eager")
    with patch():
        for function in (through_functional, stock, compiled):
            stats(reset=True)
            assert_close(function(Q, K, V, bias), expected)
            assert stats().served == 1
    stats(reset=True)
    assert_close(ours(Q, K, V, bias), expected)
    assert_close(compiled(Q, K, V, bias), expected)
    assert stats() == Stats(0, {"tensor subclass": 1})


def test_patches_nest_and_come_undone():
    patch()
    with pytest.raises(KeyError), patch():
        raise KeyError
    through_functional(query=Q, key=K, value=V)
    unpatch()
    through_functional(Q, K, V)
    unpatch()
    assert stats(reset=True) == Stats(1, {})
    assert stats() == Stats(0, {})


def test_patch_restores_anothers_function(monkeypatch):
    monkeypatch.setattr(functional, "scaled_dot_product_attention", definition)
    with patch():
        through_functional(Q, K, V)
    assert functional.scaled_dot_product_attention is definition
    assert stats() == Stats(1, {})
    monkeypatch.undo()


def test_patch_reaches_other_threads_and_outlasts_their_blocks():
    together = threading.Barrier(4)

    def work(_):
        with patch():
            together.wait()
        return [through_functional(Q, K, V) for _ in range(200)][-1]

    with patch(), ThreadPoolExecutor(4) as pool:
        for out in pool.map(work, range(4)):
            assert_close(out, stock(Q, K, V))
    assert stats() == Stats(800, {})


@torch.no_grad()
def test_patch_reaches_multihead_attention():
    layer = torch.nn.MultiheadAttention(16, 2)
    x, padding = torch.randn(5, 3, 16), torch.arange(5) >= torch.tensor([[5], [2], [1]])
    expected = layer(x, x, x, padding, need_weights=False)[0]
    with patch():
        assert_close(layer(x, x, x, padding, need_weights=False)[0], expected)
    assert stats() == Stats(1, {})


def block(q, k, v, mask):
    """Attention as models call it: with tokens before heads, and taking a view of the result."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = through_functional(q, k, v, mask, scale=q.shape[-1] ** -0.5, enable_gqa=True)
    return out.transpose(1, 2).view(len(q), q.shape[2], -1) + 1


def block_inputs(tokens):
    # Before 2.9, PyTorch's own result for grouped heads does not allow the block's view.
    kv_heads = 2 if torch.__version__ >= "2.9" else 4
    q, k, v = (torch.randn(2, tokens, heads, 8) for heads in (4, kv_heads, kv_heads))
    return q, k, v, torch.randn(2, 1, tokens, tokens) > 0


def test_compiles_whole_for_any_length_and_follows_the_patch():
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = [block_inputs(tokens) for tokens in (5, 11, 17)]
    expected = [block(*each) for each in inputs]
    with patch():
        assert_close(compiled(*inputs[0]), expected[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close([compiled(*each) for each in inputs], expected)
    assert_close(compiled(*inputs[0]), expected[0])
    assert stats() == Stats(4, {})


def test_compiled_training_for_any_length():
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (11, "fail_on_recompile")):
        *operands, mask = block_inputs(tokens)
        operands = [x.requires_grad_() for x in operands]
        expected = grad(block(*operands, mask).sin().sum(), operands)
        with patch(), torch.compiler.set_stance(stance):
            assert_close(grad(compiled(*operands, mask).sin().sum(), operands), expected)
    assert stats() == Stats(2, {})


def test_compiled_dropout_and_a_learned_mask_match_eager_calls():
    def attend(q, bias):
        return ours(q, K, V[:, :1], bias, dropout_p=0.3)

    inputs = torch.randn(3, 2, 4, 3, 8, requires_grad=True), torch.randn(3, 5, requires_grad=True)
    results = []
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        out = function(*inputs)
        results.append((out, grad(out.sin().sum(), inputs)))
    assert_close(*results)
    assert stats() == Stats(2, {})


def test_compiled_calls_broadcast_autocast_and_pass_on():
    def mixed(q, k, v, learned):
        with torch.autocast("cpu"):
            rounded = through_functional(q[0], k, v[:, :1], is_causal=True)
        return rounded, through_functional(learned, k.double(), v.double())

    learned = Q.double().requires_grad_()
    expected = mixed(Q, K, V, learned)
    with patch():
        rounded, out = torch.compile(mixed, fullgraph=True, backend="aot_eager")(Q, K, V, learned)
    assert_close(rounded, expected[0], rtol=0.02, atol=0.02)
    assert_close(*(torch.autograd.grad(x.sum(), learned) for x in (out, expected[1])))
    assert stats() == Stats(1, {"dtype": 1})


@pytest.mark.parametrize("module", ["splitcore.torch", "splitcore.compat.flash_attn"])
def test_a_missing_pytorch_is_named(module):
    code = f"import sys; sys.modules['torch'] = None; import {module}"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert f"ImportError: {module} needs torch: pip install 'splitcore[torch]'" in error
