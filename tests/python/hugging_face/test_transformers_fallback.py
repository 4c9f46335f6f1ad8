"""What goes to a model's own eager attention, and how users learn of it."""

import re
import warnings

import pytest
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import splitcore.transformers
import tiny_models
from repository import ROOT
from splitcore._transformers.attention import attention_forward
from splitcore.transformers import Stats, stats
from tiny_models import (
    CONFIGS,
    LEFT_PADDED,
    TOKENS,
    assert_same_logits,
    make_model,
    ours_and_eager,
    random_operands,
)

calls = tiny_models.calls

BATCH = {"input_ids": TOKENS, "attention_mask": LEFT_PADDED}


def test_stats_count_the_calls_that_reach_the_library(calls):
    ours, eager = ours_and_eager("llama")
    ours(**BATCH), eager(**BATCH)
    assert stats() == stats(reset=True) == Stats(served=len(calls), passed_on={})
    assert len(calls) == 2
    assert stats() == Stats(0, {})


@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_a_call_that_is_passed_on_keeps_its_soft_cap_and_sinks_in_training(model_type):
    gradients = []
    for model in ours_and_eager(model_type):
        with torch.enable_grad():
            model.train()(**BATCH, labels=TOKENS, output_attentions=True).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert stats() == Stats(0, {"output_attentions": 2})


@pytest.mark.parametrize(
    ("reason", "prepare", "changes"),
    [
        ("dropout", lambda model: model.train(), {"attention_dropout": 1.0}),
        ("dtype", lambda model: model.double(), {}),
        ("shape", lambda model: model, {"head_dim": 1026}),
    ],
)
def test_models_that_the_kernel_cannot_serve(reason, prepare, changes):
    ours, eager = (
        prepare(make_model("llama", name, **changes))(TOKENS).logits
        for name in ("splitcore", "eager")
    )
    torch.testing.assert_close(ours, eager, rtol=0, atol=0)
    assert stats() == Stats(0, {reason: 2})


def test_the_meta_device():
    model = make_model("bert", auto_class=transformers.AutoModel).to("meta")
    assert model(**{name: x.to("meta") for name, x in BATCH.items()})[0].shape == (3, 21, 64)
    assert stats() == Stats(0, {"device": 2})


@pytest.mark.parametrize(
    ("model_type", "inputs"),
    [("llama", BATCH), ("yolos", {"pixel_values": torch.arange(3072.0).sin().view(1, 3, 32, 32)})],
)
def test_attention_weights(model_type, inputs, monkeypatch):
    """YOLOS is a case because it does not pass `output_attentions` on to its attention."""
    monkeypatch.setitem(CONFIGS, "yolos", {**CONFIGS["bert"], "image_size": [32, 32]})
    ours, eager = (
        model(**inputs, output_attentions=True).attentions
        for model in ours_and_eager(model_type, transformers.AutoModel)
    )
    torch.testing.assert_close(ours, eager)
    assert stats() == Stats(0, {"output_attentions": 2})


@pytest.mark.parametrize(
    "keyword",
    [
        {"softcap": 0.5},
        {"s_aux": torch.ones(4)},
        {"position_bias": torch.arange(21.0)},
        {"indices": TOKENS},
        {"head_mask": torch.zeros(4)},
        {"sinks": torch.ones(4)},
    ],
    ids=lambda keyword: next(iter(keyword)),
)
def test_keywords_that_eager_ignores_are_ignored(keyword):
    assert_same_logits(*(model(**BATCH, **keyword).logits for model in ours_and_eager("llama")))
    assert stats() == Stats(2, {})


def usual(module, query, key, value, attention_mask, scaling, **options):
    return modeling_llama.eager_attention_forward(
        module, query, key, value, attention_mask, scaling
    )


def with_head_mask(module, query, key, value, attention_mask, scaling, **options):
    out, weights = usual(module, query, key, value, attention_mask, scaling)
    return out * options.get("head_mask", 1), weights


def with_other_scale(module, query, key, value, attention_mask, scaling, **options):
    return usual(module, query, key, value, attention_mask, 1.1 * scaling)


def with_window(module, query, key, value, attention_mask, scaling, **options):
    """Eager attention with a window that only the module knows, too long for a trial to find."""
    seen = slice(-getattr(module, "window", 0), None)
    return usual(module, query, key[:, :, seen], value[:, :, seen], None, scaling)


eager_of_the_test = None


@pytest.mark.parametrize(
    ("function", "keywords", "expected"),
    [
        (usual, {}, Stats(1, {})),
        (with_head_mask, {}, Stats(1, {})),
        (with_head_mask, {"head_mask": torch.arange(4.0)[:, None]}, Stats(0, {"head_mask": 1})),
        (with_other_scale, {}, Stats(0, {"own formula": 1})),
        (with_window, {}, Stats(0, {"own formula": 1})),
    ],
)
def test_a_models_own_eager_function(function, keywords, expected, monkeypatch):
    class Attention(torch.nn.Module):
        num_key_value_groups, window = 2, 20

        def forward(self, name):
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_of_the_test)
            return attend(self, *random_operands(5, 30), None, scaling=0.25, **keywords)[0]

    monkeypatch.setitem(globals(), "eager_of_the_test", function)
    assert_same_logits(Attention()("splitcore"), Attention()("eager"))
    assert stats() == expected


def with_dropout_on_the_output(module, query, key, value, attention_mask, scaling, dropout):
    out, weights = usual(module, query, key, value, attention_mask, scaling)
    return torch.nn.functional.dropout(out, dropout, module.training), weights


def test_an_eager_function_is_tried_again_with_dropout(monkeypatch):
    class Attention(torch.nn.Module):
        num_key_value_groups = 2

        def forward(self, name):
            torch.manual_seed(0)
            attend = ALL_ATTENTION_FUNCTIONS.get_interface(name, eager_of_the_test)
            return attend(self, *random_operands(5, 30), None, scaling=0.25, dropout=0.01)[0]

    monkeypatch.setitem(globals(), "eager_of_the_test", with_dropout_on_the_output)
    module = Attention()
    for training in (False, True):
        assert_same_logits(module.train(training)("splitcore"), module("eager"))
    assert stats() == Stats(1, {"own formula": 1})


def test_a_module_without_an_eager_function():
    module, (q, k, v) = torch.nn.Module(), random_operands(5, 9)
    keep = torch.arange(9) < torch.arange(5)[:, None]
    keywords = {"softcap": 1.0, "position_bias": torch.arange(9.0), "s_aux": torch.arange(4.0)}
    served, _ = attention_forward(module, q, k, v, keep, **keywords)
    exact, _ = attention_forward(module, q.double(), k.double(), v.double(), keep, **keywords)
    assert_same_logits(served.double(), exact)
    assert stats() == Stats(1, {"dtype": 1})
    with pytest.raises(ValueError, match="head_mask"):
        attention_forward(module, q, k, v, None, head_mask=torch.ones(4))


class LastHiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, used):
        return self.model(tokens, attention_mask=used, use_cache=False)[0]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, inputs: make_fx(model)(*inputs),
        torch.jit._trace.trace,
    ],
    ids=["make_fx", "jit"],
)
def test_a_trace_keeps_neither_the_tokens_nor_the_padding(trace):
    ours, eager = (
        LastHiddenState(make_model("bert", name, transformers.AutoModel, num_hidden_layers=1))
        for name in ("splitcore", "eager")
    )
    traced = trace(ours, (TOKENS, LEFT_PADDED))
    others = TOKENS.flip(0), LEFT_PADDED.flip(1)
    assert_same_logits(traced(*others), eager(*others))
    assert "tracing" in stats().passed_on


def warnings_from(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if "splitcore" in str(warning.message)]


@pytest.mark.parametrize("model_type", ["bloom", "mpnet", "llama", "bert"])
@pytest.mark.parametrize("built_on", ["splitcore", "eager"])
def test_one_warning_if_a_model_can_never_call_us(model_type, built_on, calls):
    is_decoder = model_type in ("bloom", "llama")
    auto_class = transformers.AutoModelForCausalLM if is_decoder else transformers.AutoModel

    def use():
        model = make_model(model_type, built_on, auto_class)
        for _ in range(2):
            model.set_attn_implementation("splitcore")
            model(TOKENS)

    messages = warnings_from(use)
    assert len(messages) == (0 if calls else 1) == (model_type in ("bloom", "mpnet"))
    assert all("never call splitcore" in message for message in messages)


def test_loading_warns_only_on_our_name(tmp_path):
    make_model("bloom", "eager").save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert not warnings_from(lambda: load(tmp_path).set_attn_implementation("eager"))
    (message,) = warnings_from(lambda: load(tmp_path, attn_implementation="splitcore"))
    assert message.startswith("BloomForCausalLM ")


def test_a_part_that_never_calls_us_is_no_cause_for_a_warning():
    def build(attention):
        config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(
            transformers.ViTConfig(**CONFIGS["vit"]), transformers.MPNetConfig(**CONFIGS["mpnet"])
        )
        return transformers.AutoModel.from_config(config, attn_implementation=attention)

    assert not warnings_from(lambda: build("splitcore"))
    assert len(warnings_from(lambda: build({"text_config": "splitcore"}))) == 1


def test_a_model_with_a_table_of_its_own_can_be_switched_after_loading():
    vision = {**CONFIGS["vit"], "patch_size": 16}
    config = transformers.GitConfig(vision_config=vision, **CONFIGS["bert"])
    model = transformers.GitForCausalLM(config).eval()
    inputs = {**BATCH, "pixel_values": torch.arange(3 * 3 * 48 * 48.0).sin().view(3, 3, 48, 48)}
    expected = model(**inputs).logits
    model.set_attn_implementation("splitcore")
    assert_same_logits(model(**inputs).logits, expected)
    assert stats() == Stats(2, {})
    with pytest.raises(KeyError, match="splitcore"):
        transformers.AutoModel.from_config(config, attn_implementation="splitcore")


@pytest.mark.parametrize("version", ["4.57.1", "5.17.0", "5.24.9", "5.28.0.dev0", "6.0.0"])
def test_an_unsupported_version_is_refused(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    project = (ROOT / "pyproject.toml").read_text()
    oldest, past_newest = re.search(r"transformers>=([\d.]+),<5\.(\d+)", project).groups()
    message = f"transformers {oldest} to 5.{int(past_newest) - 1}, and {version} is installed"
    with pytest.raises(ImportError, match=message):
        splitcore.transformers.register()
    with pytest.raises(ImportError, match=message):
        splitcore.transformers.Cache()
