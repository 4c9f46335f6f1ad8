"""A model on "splitcore" under `torch.compile` and `torch.export`."""

import copy
import io

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import BaseTorchDispatchMode
from transformers import AutoModel, masking_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import tiny_models
from splitcore._transformers.attention import attention_forward
from splitcore._transformers.masks import make_mask
from splitcore.transformers import Cache, register, stats
from tiny_models import (
    LEFT_PADDED,
    TOKENS,
    assert_same_logits,
    generate,
    make_model,
    ours_and_eager,
    random_operands,
)

calls = tiny_models.calls

PADDED = {"input_ids": TOKENS, "attention_mask": LEFT_PADDED, "use_cache": False}


class Graphs(list):
    """A back end that keeps the operators of each forward graph, after dead code has gone."""

    def compile(self, graph, inputs):
        def keep(module, _):
            module.graph.eliminate_dead_code()
            self.append([str(node.target) for node in module.graph.nodes])
            return make_boxed_func(module)

        def run(module, _):
            return make_boxed_func(module)

        return aot_autograd(fw_compiler=keep, bw_compiler=run)(graph, inputs)


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return Graphs()


def compiled(function, graphs, fullgraph=True, **options):
    return torch.compile(function, backend=graphs.compile, fullgraph=fullgraph, **options)


def count(operator, graph):
    return sum(operator in name for name in graph)


@pytest.mark.parametrize(("model_type", "fullgraph"), [("gpt_oss", True), ("gpt2", False)])
def test_one_graph_serves_any_padding_and_builds_no_mask(model_type, fullgraph, graphs, calls):
    ours, eager = ours_and_eager(model_type)
    ours = compiled(ours, graphs, fullgraph)
    holes = LEFT_PADDED * (torch.arange(21) % 5 > 0)
    for padding in holes, torch.ones_like(holes), LEFT_PADDED.flip(1), LEFT_PADDED:
        inputs = {**PADDED, "attention_mask": padding}
        calls.clear()
        assert_same_logits(ours(**inputs).logits, eager(**inputs).logits)
    assert [call["kv_starts"] for call in calls] == [[0, 4, 17]] * 2
    (graph,) = graphs
    assert (count("_model_attention", graph), count("aten.where", graph)) == (2, 0)
    assert (stats().served, stats().passed_on) == (8, {})


def test_compiled_training_has_eagers_gradients(graphs):
    ours, eager = ours_and_eager("gemma2")
    with torch.enable_grad():
        for model in compiled(ours, graphs), eager:
            model(**PADDED, labels=TOKENS).loss.backward()
    for got, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        torch.testing.assert_close(got.grad, expected.grad, atol=1e-5, rtol=1e-4)
    assert (stats().served, stats().passed_on) == (2, {})


def test_both_passes_drop_the_same_weights_and_a_bias_gets_its_gradient(graphs):
    module = torch.nn.Module().train()

    def attend(q, k, v, bias, sinks):
        options = {"dropout": 0.5, "position_bias": bias, "s_aux": sinks}
        return attention_forward(module, q, k, v, make_mask(3, 5, 5), **options)[0]

    results = []
    for function in attend, compiled(attend, graphs):
        inputs = [*random_operands(5, 5), torch.arange(25.0).sin().view(5, 5), torch.arange(4.0)]
        torch.manual_seed(0)
        with torch.enable_grad():
            out = function(*[x.requires_grad_() for x in inputs])
            results.append([out, *torch.autograd.grad(out.square().sum(), inputs)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_the_model_edits_is_used_as_edited(mode, graphs):
    module = torch.nn.Module().eval()

    def attend(q, k, v):
        mask = make_mask(3, 5, 5)
        mask[..., 0] -= 3
        return attention_forward(module, q, k, v, mask)[0]

    with mode():
        operands = random_operands(5, 5)
        torch.testing.assert_close(compiled(attend, graphs)(*operands), attend(*operands))


def test_packed_documents_stay_lengths(graphs, calls):
    ours, eager = (make_model("mistral", x, num_hidden_layers=1) for x in ("splitcore", "eager"))
    ours = compiled(ours, graphs)
    for cut in 8, 3:
        inputs = {
            "position_ids": torch.tensor([[*range(cut), *range(21 - cut)]]),
            "use_cache": False,
        }
        with torch.inference_mode():
            assert_same_logits(
                ours(TOKENS[:1], **inputs).logits, eager(TOKENS[:1], **inputs).logits
            )
    assert [call["q_lens"] for call in calls] == [[8, 13], [3, 18]]
    assert [count("aten.where", graph) for graph in graphs] == [0]


def test_layers_that_are_compiled_alone_share_a_graph(graphs, calls):
    ours, eager = ours_and_eager("llama")
    for layer in ours.model.layers:
        layer.forward = compiled(layer.forward, graphs)
    assert_same_logits(ours(**PADDED).logits, eager(**PADDED).logits)
    assert len(graphs) == 1
    assert [call["kv_starts"] for call in calls] == [[0, 4, 17]] * 2


def test_a_mask_stays_lazy_in_a_model_whose_graph_breaks(graphs, calls):
    ours, eager = (make_model("mistral", x, num_hidden_layers=1) for x in ("splitcore", "eager"))
    ours.model.layers[0].mlp.register_forward_hook(torch.compiler.disable(lambda *_: None))
    got = torch.compile(ours, backend="eager")(**PADDED).logits
    assert_same_logits(got, eager(**PADDED).logits)
    assert [(call["bias"], call["mask"].left) for call in calls] == [(None, 4)]


def test_calls_that_go_to_eager_attention_stay_in_the_graph(graphs):
    ours, eager = (make_model("llama", x, num_hidden_layers=1) for x in ("splitcore", "eager"))
    ours(**PADDED, output_attentions=True)  # transformers cannot add its hooks in a graph.
    stats(reset=True)
    ours, eager = (x(**PADDED, output_attentions=True) for x in (compiled(ours, graphs), eager))
    torch.testing.assert_close(ours.attentions, eager.attentions)
    assert (stats().served, stats().passed_on) == (0, {"output_attentions": 1})


def eager_with_a_clamp(module, query, key, value, attention_mask, **kwargs):
    weights = (query @ key.mT / 4).clamp(max=2).softmax(-1)
    return (weights @ value).transpose(1, 2), weights


class Clamped(torch.nn.Module):
    def forward(self, registry, q, k, v):
        return registry.get_interface("splitcore", eager_with_a_clamp)(self, q, k, v, None)[0]


def test_a_models_own_formula_is_kept(graphs):
    operands = random_operands(5, 5, kv_heads=4)
    got = compiled(Clamped(), graphs)(ALL_ATTENTION_FUNCTIONS, *operands)
    torch.testing.assert_close(got, eager_with_a_clamp(None, *operands, None)[0])
    assert stats().passed_on == {"own formula": 1}


def test_a_graph_follows_the_options_of_its_name(graphs, calls):
    register("approximate", compute="int8", batch_invariant=True)
    compiled(make_model("llama", "approximate", num_hidden_layers=1), graphs)(**PADDED)
    assert [(call["compute"], call["batch_invariant"]) for call in calls] == [("int8", True)]


def test_generation_with_a_static_cache_does_not_recompile(graphs, calls):
    ours, eager = ours_and_eager("gemma2")
    ours.forward = compiled(ours.forward, graphs)
    assert_same_logits(generate(ours, cache_implementation="static"), generate(eager))
    assert len(graphs) == 2  # The prompt's, and a token's.
    assert all(call["bias"] is None and call["mask"].keep is None for call in calls)


@pytest.mark.parametrize("format", [None, "int4"])
def test_compiled_generation_appends_to_our_cache_in_place(format, graphs, calls):
    model = make_model("gemma2")
    plain, cache = (Cache(model.config, format=format) for _ in range(2))
    expected = generate(model, 20, cache=plain)
    model.forward = compiled(model.forward, graphs)
    calls.clear()
    assert_same_logits(generate(model, 20, cache=cache), expected)
    assert [count("_cache_copy", x) + count("aten.where", x) for x in graphs] == [0, 0]
    assert all(isinstance(call["k"], torch.Tensor) == (format is None) for call in calls)
    for got, layer in zip(copy.deepcopy(cache).layers, plain.layers, strict=True):
        assert got.get_seq_length() == layer.get_seq_length() == 40
        torch.testing.assert_close(got.keys + 0, layer.keys + 0)


def test_a_graph_may_read_and_crop_what_it_appended(graphs):
    config = make_model("llama").config
    _, k, v = random_operands(1, 6)

    def use(cache):
        returned, _ = cache.update(k, v, 0)
        length = cache.get_seq_length()
        cache.crop(-2)
        return returned * length, cache.layers[0].keys.clone()

    cache, function = Cache(config), compiled(use, graphs, fullgraph=False)
    torch.testing.assert_close(function(cache), (k * 6, k[:, :, :4]))
    both = torch.cat([k[:, :, :4], k], 2)
    torch.testing.assert_close(function(cache), (both * 10, both[:, :, :8]))


@pytest.mark.filterwarnings("ignore:While compiling")
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_takes_other_lengths_and_padding(strict, graphs, calls):
    ours, eager = (
        make_model("mistral", name, AutoModel, num_hidden_layers=1)
        for name in ("splitcore", "eager")
    )
    tokens = {1: torch.export.Dim("tokens", max=999)}
    shapes = {"input_ids": tokens, "attention_mask": tokens, "use_cache": None, "return_dict": None}
    inputs = {**PADDED, "return_dict": False}
    with torch.enable_grad():
        program = torch.export.export(ours, (), inputs, dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, saved := io.BytesIO())
    others = {**inputs, "input_ids": TOKENS[:, :13], "attention_mask": LEFT_PADDED[:, 8:]}
    got = torch.export.load(io.BytesIO(saved.getvalue())).module()(**others)
    assert_same_logits(got[0], eager(**others)[0])
    assert [call["kv_starts"] for call in calls] == [[0, 0, 9]]


def test_any_other_pattern_is_a_dense_mask(graphs):
    module = torch.nn.Module().eval()

    def attend(q, k, v):
        chunks = masking_utils.chunked_causal_mask_function(2, torch.zeros(3, dtype=torch.long))
        return attention_forward(module, q, k, v, make_mask(3, 5, 5, mask_function=chunks))[0]

    operands = random_operands(5, 5)
    torch.testing.assert_close(compiled(attend, graphs)(*operands), attend(*operands))


def test_an_edit_of_the_tokens_that_an_update_returned_reaches_the_cache(graphs):
    module, (q, k, v) = torch.nn.Module().eval(), random_operands(1, 6)

    def attend(cache):
        keys, values = cache.update(k, v, 0)
        return attention_forward(module, q, keys.mul_(2), values, None)[0]

    plain, cache = (Cache(make_model("llama").config) for _ in range(2))
    torch.testing.assert_close(compiled(attend, graphs)(cache), attend(plain))
    torch.testing.assert_close(cache.layers[0].keys, 2 * k)


def test_a_window_layer_is_up_to_date_and_writable_after_a_compiled_step(graphs):
    cache, (_, k, v) = Cache(make_model("mistral").config), random_operands(1, 3)
    step = compiled(lambda cache: cache.update(k, v, 0)[0].sum(), graphs)
    for _ in range(4):  # The window fills on the way.
        step(cache)
    assert len(graphs) == 2
    buffer = cache.layers[0]._keys._buffer.data_ptr()
    cache.reorder_cache(torch.tensor([1, 0, 2]))
    assert cache.layers[0]._keys._buffer.data_ptr() == buffer
    step(cache)
    keys = compiled(lambda cache: cache.layers[0].keys + 0, graphs)(cache)
    torch.testing.assert_close(keys, torch.cat([k[[1, 0, 2], :, 2:], k], 2))


@pytest.mark.parametrize(
    "use", [lambda cache: cache.crop(-2), lambda cache: cache.layers[0].keys, Cache.reset]
)
def test_a_graph_may_use_the_cache_before_it_appends(use, graphs):
    _, k, v = random_operands(1, 6)

    def step(cache):
        use(cache)
        return cache.update(v, k, 0)[0] + 0

    results = []
    for function in step, compiled(step, graphs, fullgraph=False):
        cache = Cache(make_model("llama").config)
        cache.update(k, v, 0)
        results.append([function(cache), cache.layers[0].keys, cache.get_seq_length()])
    torch.testing.assert_close(*results)


def test_the_operators_gradients_under_a_dispatch_mode():
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return attention_forward(self, q, k, v, make_mask(3, 5, 5))[0]

    module, inputs = Attention().eval(), random_operands(5, 5)
    exported = torch.export.export(module, inputs).module()
    with torch.enable_grad():
        expected = torch.autograd.grad(module(*[x.requires_grad_() for x in inputs]).sum(), inputs)
        with BaseTorchDispatchMode():
            got = torch.autograd.grad(exported(*inputs).sum(), inputs)
    torch.testing.assert_close(got, expected)


def test_with_gradients_enabled_a_window_layer_is_traced_as_a_stock_one(graphs):
    config, (_, k, v) = make_model("mistral").config, random_operands(1, 3)

    def steps(cache):
        return [cache.update(k, v, 0)[0] + 0 for _ in range(3)]

    with torch.enable_grad():
        torch.testing.assert_close(compiled(steps, graphs)(Cache(config)), steps(Cache(config)))


def test_compiled_code_may_make_a_cache(graphs):
    config, (_, k, v) = make_model("gemma2").config, random_operands(1, 3)
    function = compiled(lambda: Cache(config).update(k, v, 0)[0] + 0, graphs, fullgraph=False)
    torch.testing.assert_close(function(), k)
