"""Under any tracer, every entry point gives the right result for new inputs, or an error."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import splitcore as sc
from entry_points import DIRECT, OPERATORS, arguments_of
from splitcore.compat.flash_attn.layers.rotary import RotaryEmbedding

EVERY = DIRECT | OPERATORS


@pytest.fixture(autouse=True, scope="module")
def _one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def exported(function, arguments):
    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return function(*tensors)

    return torch.export.export(Module(), tuple(arguments), strict=False).module()


def jit_traced(function, arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It is deprecated, and warns of every shape that is read.
        return torch.jit._trace.trace(function, tuple(arguments), check_trace=False)


RECORDERS = {
    "make_fx": lambda function, arguments: make_fx(function)(*arguments),
    "pre-dispatch": lambda function, arguments: make_fx(function, pre_dispatch=True)(*arguments),
    "export": exported,
    "jit": jit_traced,
}


def assert_right_on_new_inputs(traced, function):
    got, expected = (tree_leaves(run(*arguments_of(function, 1))) for run in (traced, function))
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("name", DIRECT)
def test_a_direct_call_refuses_to_be_recorded(name, recorder):
    with pytest.raises(TypeError, match="is being traced by"):
        RECORDERS[recorder](DIRECT[name], arguments_of(DIRECT[name], 0))


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("name", OPERATORS)
def test_a_recorded_operator_follows_its_inputs(name, recorder):
    function = OPERATORS[name]
    assert_right_on_new_inputs(RECORDERS[recorder](function, arguments_of(function, 0)), function)


@pytest.mark.parametrize("name", EVERY)
def test_compiled_code_follows_its_inputs(name):
    torch.compiler.reset()
    compiled = torch.compile(EVERY[name], backend="aot_eager")
    compiled(*arguments_of(EVERY[name], 0))
    assert_right_on_new_inputs(compiled, EVERY[name])


def test_compiled_code_makes_many_direct_calls_at_many_lengths():
    def calls(x):
        codes = sc.quantize(x, "int8")
        out, lse = sc.attention(codes, codes, codes, return_lse=True)
        out = out + sc.attention(x, x, x, mask=sc.Mask.causal())
        return codes.dequantize() + 1, sc.merge([out, x], [lse, lse]), sc.split(x, pieces=2, axis=1)

    torch.compiler.reset()
    compiled = torch.compile(calls, backend="aot_eager")
    for tokens in range(3, 15):  # More shapes than Dynamo compiles for one function.
        x = torch.randn(1, 2, tokens, 32)
        torch.testing.assert_close(compiled(x), calls(x))


@pytest.mark.parametrize("name", EVERY)
def test_a_mode_that_only_observes_is_let_through(name):
    def observed(*arguments):
        with FlopCounterMode(display=False):
            return EVERY[name](*arguments)

    assert_right_on_new_inputs(observed, EVERY[name])


@pytest.mark.parametrize(
    "trace",
    [
        lambda run, x: make_fx(run, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
        lambda run, x: exported(run, [x]),
        lambda run, x: torch.func.functionalize(run)(x),
    ],
)
def test_tracing_leaves_no_false_tables_in_a_rotary_embedding(trace):
    traced, fresh, x = RotaryEmbedding(16), RotaryEmbedding(16), torch.randn(1, 4, 3, 2, 16)
    trace(lambda x: traced(x.clone()), x)
    torch.testing.assert_close(traced(x.clone()), fresh(x.clone()))


def self_attention(x):
    return sc.attention(x, x, x) + 0


def on_fake_tensors(x):
    with FakeTensorMode() as mode:
        return self_attention(mode.from_tensor(x))


def on_real_tensors_in_a_fake_mode(x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return self_attention(x)


@pytest.mark.parametrize(
    "run",
    [
        on_fake_tensors,
        on_real_tensors_in_a_fake_mode,
        lambda x: self_attention(x.to("meta")),
        lambda x: torch.fx.symbolic_trace(self_attention),
        lambda x: torch.func.vmap(self_attention)(x[None]),
        lambda x: torch.func.functionalize(self_attention)(x),
        lambda x: torch.func.jvp(self_attention, (x,), (x,)),
        lambda x: torch.func.grad(lambda x: self_attention(x).sum())(x),
    ],
)
def test_tensors_without_memory_of_their_own_are_refused(run):
    message = r"^q (is being|does not export|requires|has a forward-mode)"
    with pytest.raises((TypeError, ValueError), match=message):
        run(torch.ones(1, 2, 4, 8))


class Tracer:
    """Like `jax.core.Tracer`, it has an array's methods, but they raise."""

    __module__ = "jax._src.core"
    ndim, shape, dtype = 1, (1,), np.dtype("int32")

    def __dlpack__(self, *arguments, **options):
        raise AssertionError("a tracer has no values")

    __dlpack_device__ = __array__ = __index__ = __float__ = tolist = __dlpack__


class JitTracer(Tracer):
    pass


X, TRACED = np.ones((1, 2, 4, 8), np.float32), JitTracer()


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("q", lambda: sc.attention(TRACED, TRACED, TRACED)),
        *[
            (name, lambda name=name: sc.attention(X, X, X, **{name: TRACED}))
            for name in ("out", "bias", "scale", "sinks", "kv_lens", "page_table", "seed")
        ],
        ("kv_lens", lambda: sc.attention(X, X, X, kv_lens=[TRACED])),
        ("mask.left", lambda: sc.Mask(left=TRACED)),
        ("d_out", lambda: sc.attention_backward(X, X, X, X, X[..., 0], TRACED)),
        (
            "q_heads",
            lambda: sc.plan(q_lens=[1], kv_lens=[1], q_heads=TRACED, kv_heads=1, head_dim=8),
        ),
        ("outs", lambda: sc.merge([TRACED], [X[..., 0]])),
        ("x", lambda: sc.quantize(TRACED, "int8")),
        ("x", lambda: sc.split(TRACED, [1])),
        ("sizes", lambda: sc.split(X, TRACED)),
        ("k", lambda: sc.select_blocks(X, TRACED)),
        ("starts", lambda: sc.write_kv(X + 1, X + 1, X, X, TRACED)),
    ],
)
def test_another_librarys_tracer_is_named(name, call):
    with pytest.raises(TypeError, match=rf"^{name}\S* is being traced by jax"):
        call()


def test_an_operator_refuses_to_drop_gradients_inside_a_transform():
    x = torch.ones(1, 2, 4, 8)
    with pytest.raises(ValueError, match="requires gradients"):
        torch.func.grad(lambda x: torch.ops.splitcore.attention(x, x, x)[0].sum() + x.sum())(x)


def test_an_operator_refuses_a_meta_tensor_beside_real_ones():
    x = torch.ones(1, 2, 4, 8)
    with pytest.raises(TypeError, match="v is on the meta device"):
        torch.ops.splitcore.attention(x, x, x.to("meta"))
