"""`torch.ops.splitcore` with the 8-bit mode, `qk_extra`, quantised caches and `write_kv`."""

import dataclasses
import io

import pytest
import torch
from torch.autograd import grad
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.flop_counter import FlopCounterMode

import splitcore as sc
import splitcore.torch
from reference import assert_accurate
from splitcore._torch.cache_arguments import as_caches

ops = torch.ops.splitcore
torch.manual_seed(0)
Q, K, V = torch.randn(2, 4, 3, 32), torch.randn(2, 2, 8, 32), torch.randn(2, 2, 8, 7)
EXTRA = [torch.randn(2, 4, 3, 6), torch.randn(2, 1, 8, 6)]
NEW = torch.randn(2, 2, 3, 32), torch.randn(2, 2, 3, 7)


def copied(values):
    return tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, values)


def learned(tensors):
    return [x.clone().requires_grad_() for x in tensors]


def with_offsets(x):
    cache = sc.quantize(x, "int8")
    return dataclasses.replace(cache, offset=torch.ones_like(cache.scale))


def as_bytes(cache):
    """opcheck cannot compare 8-bit floats."""
    data, scale = cache.data.view(torch.uint8), cache.scale
    scale = scale.view(torch.uint8) if scale.itemsize == 1 else scale
    return dataclasses.replace(cache, data=data, scale=scale)


# Functions that return new caches for K and V.
CACHES = {
    "plain": lambda: (K.clone(), V.clone()),
    "int8": lambda: (sc.quantize(K, "int8"), sc.quantize(V, "int8")),
    "offsets, plain v": lambda: (with_offsets(K), V.clone()),
    "plain k, odd int4": lambda: (K.clone(), sc.quantize(V, "int4")),
    "mx, fixed fp8": lambda: (
        as_bytes(sc.quantize(K, "mxfp4")),
        as_bytes(sc.quantize(V, "fp8_e4m3", per="head")),
    ),
}
PLACES = {
    "starts": {"starts": torch.tensor([1, 4])},
    "pages": {
        "starts": torch.tensor([5, 0]),
        "lens": torch.tensor([3, 2]),
        "page_table": torch.tensor([[1], [0]]),
    },
    "slots": {"slots": torch.tensor([[9, -1, 0], [3, 15, 7]])},
}


def as_arguments(*caches):
    """The tensors that take the places of K and V, and the operators' keywords for the rest."""
    fields = {
        f"{name}_{field}": value
        for name, cache in zip("kv", caches, strict=True)
        if isinstance(cache, sc.Quantized)
        for field, value in vars(cache).items()
    }
    return [fields.pop(f"{name}_data", x) for name, x in zip("kv", caches, strict=True)], fields


def as_numpy(cache):
    if torch.is_tensor(cache):
        return cache.numpy()
    fields = {name: x.numpy() for name, x in vars(cache).items() if torch.is_tensor(x)}
    return dataclasses.replace(cache, **fields)


def test_positional_calls_keep_their_meaning():
    before = ["bhsd", None, None, 0, "top_left", 0, 0, *[None] * 12, False]
    out, _ = ops.attention(Q, K, V, *before, 0.5, torch.tensor(7))
    assert torch.equal(
        out, sc.attention(Q, K, V, mask=sc.Mask.causal("top_left"), dropout=0.5, seed=7)
    )


def test_the_8_bit_mode():
    q = torch.randn(1, 2, 128, 32)
    torch.library.opcheck(ops.attention, (q, q, q), {"compute": "int8"})
    out, _ = ops.attention(q, q, q, compute="int8")
    assert torch.equal(out, sc.attention(q, q, q, compute="int8"))


def test_qk_extra_passes_opcheck_and_is_accurate():
    options = {"qk_extra": learned(EXTRA), "dropout": 0.2, "seed": torch.tensor(3)}
    torch.library.opcheck(ops.attention, learned((Q, K, V)), options)
    result = [x.numpy() for x in ops.attention(Q, K, V, qk_extra=tuple(EXTRA))]
    assert_accurate(result, *map(as_numpy, (Q, K, V)), qk_extra=[x.numpy() for x in EXTRA])


@pytest.mark.parametrize("wanted", [(0, 1, 2, 3, 4), (3,), (2, 4)])
def test_the_gradients_of_qk_extra(wanted):
    def attend(q, k, v, *extra):
        return ops.attention(q, k, v, qk_extra=extra)[0]

    def observed(*inputs):
        with FlopCounterMode(display=False):
            return attend(*inputs)

    def definition(*inputs):
        q, k, v, q_extra, k_extra = (x.double() for x in inputs)
        scores = q @ k.repeat_interleave(2, 1).mT + q_extra @ k_extra.mT
        return ((scores / 38**0.5).softmax(-1) @ v.repeat_interleave(2, 1)).float()

    inputs = [x.clone().requires_grad_(at in wanted) for at, x in enumerate((Q, K, V, *EXTRA))]
    leaves = [inputs[at] for at in wanted]
    expected = grad(definition(*inputs).sin().sum(), leaves)
    for function in (attend, observed, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        assert_close(grad(function(*inputs).sin().sum(), leaves), expected)


def test_a_drawn_seed_leaves_the_later_arguments_in_place():
    def attend(q):
        return ops.attention(q, K, V, dropout=0.5, qk_extra=EXTRA)[0]

    results = []
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(function(Q))
    assert_close(*results)


@pytest.mark.parametrize("name", [*list(CACHES)[1:], "blocks of tokens"])
def test_attention_reads_quantised_caches(name):
    make = CACHES.get(name, lambda: (K, as_bytes(sc.quantize(K, "mxfp4", block_axis="tokens"))))
    caches = make()
    data, fields = as_arguments(*caches)
    if name == "blocks of tokens":
        del fields["v_width"]
    torch.library.opcheck(ops.attention, (Q, *data), fields)
    result = [x.numpy() for x in ops.attention(Q, *data, **fields)]
    assert_accurate(result, *map(as_numpy, (Q, *caches)))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CACHES)
def test_write_kv_writes_what_the_function_does(name, place):
    (data, fields), expected = as_arguments(*CACHES[name]()), CACHES[name]()
    if place == "slots":
        torch.library.opcheck(ops.write_kv, (*copied(data), *NEW), copied(fields) | PLACES[place])
    assert ops.write_kv(*data, *NEW, **PLACES[place], **fields) is None
    sc.write_kv(*expected, *NEW, **PLACES[place])
    assert_close((data, tensors_of(fields)), comparable(expected), rtol=0, atol=0)
    assert not torch.equal(data[0], as_arguments(*CACHES[name]())[0][0])


def tensors_of(fields):
    return {name: x for name, x in fields.items() if torch.is_tensor(x)}


def comparable(caches):
    data, fields = as_arguments(*caches)
    return data, tensors_of(fields)


class Step(torch.nn.Module):
    """A decode step, whose caches are its buffers."""

    def __init__(self, *caches):
        super().__init__()
        (k, v), fields = as_arguments(*caches)
        self.tensor_names = list(tensors_of(fields))
        self.settings = {name: x for name, x in fields.items() if name not in self.tensor_names}
        for name, x in {"k_cache": k, "v_cache": v, **tensors_of(fields)}.items():
            self.register_buffer(name, x)

    def forward(self, q, k, v, starts, lens):
        fields = {**self.settings, **{name: getattr(self, name) for name in self.tensor_names}}
        ops.write_kv(self.k_cache, self.v_cache, k, v, starts, **fields)
        return ops.attention(q, self.k_cache, self.v_cache, kv_lens=lens, right=0, **fields)[0]


def step_inputs(start):
    return Q, *(x + start for x in NEW), torch.tensor([start] * 2), torch.tensor([start + 3] * 2)


def assert_steps(step, make_caches):
    """Checks two steps against the functions. The second reads what the first wrote."""
    caches = make_caches()
    for start in (0, 3):
        q, k, v, starts, lens = inputs = step_inputs(start)
        sc.write_kv(*caches, k, v, starts)
        expected = sc.attention(q, *caches, kv_lens=lens, mask=sc.Mask.causal())
        assert torch.equal(step(*inputs), expected)


def float8_caches():
    return sc.quantize(K, "fp8_e4m3"), sc.quantize(V, "fp8_e5m2", per="tensor")


@pytest.fixture
def addresses(monkeypatch):
    """The addresses of the caches' tensors, as the kernels of the two operators receive them."""
    seen = set()

    def spy(k, v, fields):
        seen.update(x.data_ptr() for x in (k, v, *fields) if torch.is_tensor(x))
        return as_caches(k, v, fields)

    for module in (splitcore._torch.ops, splitcore._torch.write_kv_operator):
        monkeypatch.setattr(module, "as_caches", spy)
    torch.compiler.reset()
    return seen


@pytest.mark.parametrize("make_caches", [CACHES["plain"], float8_caches])
def test_inductor_writes_and_reads_the_cache_in_place(make_caches, addresses):
    step = Step(*make_caches())
    assert_steps(torch.compile(step, fullgraph=True), make_caches)
    assert addresses == {x.data_ptr() for x in step.buffers()}


# For one allocation of [layers, 2, batch, heads, slots, width]: what the compiled function is
# given, and how it finds the two caches in that.
VIEWS = {
    "taken inside": (lambda x: [x], lambda x: (x[1, 0], x[1, 1])),
    "taken outside": (lambda x: [x[1, 0], x[1, 1]], lambda k, v: (k, v)),
    "of a view": (lambda x: [x[1]], lambda x: x.unbind()),
    "v within k": (lambda x: [x[1, 1]], lambda x: (x, x[..., :16])),
}


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [("taken inside", True), ("taken outside", True), ("of a view", False), ("v within k", False)],
)
def test_inductor_writes_caches_that_are_views_of_one_allocation(name, dynamic, addresses):
    outside, inside = VIEWS[name]
    k, v = NEW[0], -NEW[0]

    def step(k, v, starts, *given):
        caches = inside(*given)
        ops.write_kv(*caches, k, k[..., :16] if name == "v within k" else v, starts)
        return ops.attention(Q, *caches)[0]

    memory, starts = torch.randn(3, 2, *K.shape), PLACES["starts"]["starts"]
    expected = memory.clone()
    out = torch.compile(step, fullgraph=True, dynamic=dynamic)(k, v, starts, *outside(memory))
    if torch.__version__ >= "2.16" or name == "taken inside":
        assert addresses == {x.data_ptr() for x in inside(*outside(memory))}
    assert torch.equal(out, step(k, v, starts, *outside(expected)))
    assert torch.equal(memory, expected)


def test_compiled_code_writes_quantised_caches_that_share_their_allocations():
    def step(*tensors):
        scales = {"k_scale": tensors[2], "v_scale": tensors[3]}
        formats = {"k_format": "int8", "v_format": "int8"}
        ops.write_kv(*tensors[:2], NEW[0], -NEW[0], **PLACES["slots"], **scales, **formats)

    memory = torch.zeros(2, *K.shape, dtype=torch.int8), torch.zeros(2, *K.shape[:-1], 1)
    expected = copied(memory)
    step(*expected[0], *expected[1])
    torch.compile(step, fullgraph=True, backend="aot_eager")(*memory[0], *memory[1])
    assert_close(memory, expected, rtol=0, atol=0)


def test_an_exported_step_keeps_its_cache():
    name = "plain k, odd int4"
    program = torch.export.export(Step(*CACHES[name]()), step_inputs(1), strict=False)
    torch.export.save(program, file := io.BytesIO())
    assert_steps(torch.export.load(file).module(), CACHES[name])
    assert_steps(program.run_decompositions().module(), CACHES[name])


CODES = sc.quantize(K, "int8")
INT8_K = {"k_scale": CODES.scale, "k_format": "int8"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.attention(x, K, V, compute="int8"), 'compute is "int8"'),
        (lambda x: ops.attention(x, CODES.data, V, **INT8_K), "k is a quantised operand"),
        (lambda x: ops.write_kv(K, K + 0, x[:, :2], x[:, :2], **PLACES["starts"]), "k requires"),
    ],
)
def test_what_has_no_gradient_is_refused_compiled_or_not(call, message):
    (x,) = learned([Q])
    for function in (call, torch.compile(call, fullgraph=True, backend="aot_eager")):
        with pytest.raises((ValueError, RuntimeError), match=message):
            function(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compute": "int4"}, "compute is"),
        ({"qk_extra": EXTRA[:1]}, "qk_extra is a list"),
        ({"k_format": "int8"}, "k_scale is missing; expected it with k_format"),
        ({"v_scale": CODES.scale}, "v_format is missing; expected it with v_scale"),
        ({"v_block_axis": "tokens"}, "v_scale is missing; expected it with v_block_axis"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ops.attention(Q, K, V, **options)


def test_interleaved_caches_that_are_separate_inputs_are_refused():
    """PyTorch would write every later layer at the address of the first."""
    pool, k = torch.zeros(2, 2, 2, 8, 32), NEW[0]
    write = torch.compile(lambda *x: ops.write_kv(*x), backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="interleave in one allocation"):
        write(*pool.unbind(1), k, k, torch.tensor([0, 0]))
    assert not pool.any()
