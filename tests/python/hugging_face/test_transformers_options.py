"""The options of `register`, and packed documents that arrive as running totals."""

import pytest
import torch
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    StaticCache,
)

import tiny_models
from splitcore.transformers import register, stats
from tiny_models import (
    LEFT_PADDED,
    TOKENS,
    assert_same_logits,
    generate,
    make_model,
    ours_and_eager,
)

calls = tiny_models.calls

LENGTHS = [8, 1, 12]
TOTALS = torch.tensor([0, 8, 9, 9, 21], dtype=torch.int32)  # One document is empty.
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])[None]
PACKED = {"position_ids": POSITIONS, "cu_seq_lens_q": TOTALS, "cu_seq_lens_k": TOTALS.clone()}


def test_each_name_has_its_own_options(calls):
    register("quick", compute="int8")
    register("repeatable", batch_invariant=True)
    for name in "quick", "repeatable", "splitcore":
        generate(make_model("llama", name, num_hidden_layers=1), 2, attention_mask=None)
    options = [(call.get("compute"), call.get("batch_invariant")) for call in calls]
    assert options == [("int8", None)] * 2 + [(None, True)] * 2 + [(None, None)] * 2


def test_a_name_can_be_given_new_options(calls):
    model = make_model("llama", num_hidden_layers=1)
    register(compute="int8")
    model(TOKENS)
    assert [call["compute"] for call in calls] == ["int8"]


@pytest.mark.parametrize("training", [False, True])
def test_the_8_bit_mode_leaves_gradients_to_eager(training):
    register("quick", compute="int8")
    models = [make_model("llama", name).train(training) for name in ("quick", "eager")]
    with torch.enable_grad():
        for model in models:
            model(TOKENS, attention_mask=LEFT_PADDED, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*[[x.grad for x in model.parameters()] for model in models])
    assert (stats().served, stats().passed_on) == (0, {"gradients": 2})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"name": "new", "compute": "int4"}, ValueError, "compute is 'int4'"),
        ({"name": "new", "batch_invariant": "no"}, TypeError, "batch_invariant is 'no'"),
        ({"name": "sdpa"}, ValueError, "name is 'sdpa'"),
        ({"name": "splitcore_flash"}, ValueError, "meanings of its own"),
        ({"name": "splitcore/int8"}, ValueError, "meanings of its own"),
        ({"name": "register"}, ValueError, "already in use"),
        ({"name": None}, TypeError, "name is None"),
    ],
)
def test_bad_options_register_nothing(options, error, message):
    before = dict(AttentionInterface())
    with pytest.raises(error, match=message):
        register(**options)
    assert dict(AttentionInterface()) == before


def one_by_one(model):
    return torch.cat([model(document)[0] for document in TOKENS[:1].split(LENGTHS, 1)], 1)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),  # With a cache, transformers does not look at the positions.
        ("gemma2", {"use_cache": False}),
        ("gemma2", {"attention_mask": torch.ones(1, 21)}),
        ("bert", {}),
        ("gpt2", {"cu_seq_lens_q": TOTALS.tolist(), "cu_seq_lens_k": TOTALS[None]}),
    ],
)
def test_running_totals_become_lengths(model_type, options, calls):
    auto_class = AutoModel if model_type == "bert" else AutoModelForCausalLM
    ours, eager = ours_and_eager(model_type, auto_class)
    assert_same_logits(ours(TOKENS[:1], **PACKED | options)[0], one_by_one(eager))
    assert [(x["q_lens"], x["bias"], x["mask"].keep) for x in calls] == [(LENGTHS, None, None)] * 2


@pytest.mark.parametrize(
    "options",
    [{"output_attentions": True}, {"attention_mask": torch.full((1, 1, 21, 21), -1e30).triu(1)}],
    ids=["on eager attention", "with the user's own mask"],
)
def test_running_totals_hold_where_the_mask_is_dense(options):
    ours, eager = ours_and_eager("llama")
    assert_same_logits(ours(TOKENS[:1], **PACKED, **options)[0], one_by_one(eager))


def test_running_totals_in_a_graph(calls):
    torch.compiler.reset()
    ours, eager = (make_model("llama", x, num_hidden_layers=1) for x in ("splitcore", "eager"))
    ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert_same_logits(ours(TOKENS[:1], **PACKED)[0], one_by_one(eager))
    assert [call["q_lens"] for call in calls] == [LENGTHS]


@pytest.mark.parametrize("reentrant", [False, True])
def test_running_totals_in_checkpointed_training(reentrant):
    ours, eager = (model.train() for model in ours_and_eager("llama"))
    ours.activation_checkpointing_enable({"use_reentrant": reentrant})
    with torch.enable_grad():
        ours(TOKENS[:1], **PACKED)[0].square().mean().backward()
        one_by_one(eager).square().mean().backward()
    gradients = [[x.grad for x in model.parameters()] for model in (ours, eager)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


def test_totals_that_count_other_tokens_are_ignored_as_on_eager():
    totals = {"cu_seq_lens_q": TOTALS, "cu_seq_lens_k": TOTALS, "attention_mask": LEFT_PADDED}
    assert_same_logits(*[model(TOKENS, **totals).logits for model in ours_and_eager("llama")])


@pytest.mark.parametrize("wrong", [[8, 9, 21], [0, 9, 8, 21], [0, 7, 9, 9, 21], [0, 21]])
def test_wrong_totals_are_refused(wrong):
    with pytest.raises(ValueError, match="expected equal running totals"):
        make_model("llama")(TOKENS[:1], **{**PACKED, "cu_seq_lens_q": torch.tensor(wrong)})


@pytest.mark.parametrize("model_type", ["t5", "whisper", "vit"])
def test_totals_do_not_divide_other_tokens_that_happen_to_be_as_many(model_type):
    auto_class = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModel
    torch.manual_seed(0)
    count, inputs = {
        "t5": (8, {"input_ids": TOKENS[:1, :8], "decoder_input_ids": TOKENS[1:2, :8]}),
        "whisper": (
            15,
            {"input_features": torch.randn(1, 8, 30), "decoder_input_ids": TOKENS[:1, :15]},
        ),
        "vit": (10, {"pixel_values": torch.randn(1, 3, 48, 48)}),
    }[model_type]
    totals = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 3, count]))
    assert_same_logits(*[x(**inputs, **totals)[0] for x in ours_and_eager(model_type, auto_class)])


def test_packed_documents_are_refused_beside_a_static_cache():
    model = make_model("llama")
    with pytest.raises(ValueError, match="a cache gives them 30 keys"):
        model(TOKENS[:1], **PACKED, cache=StaticCache(model.config, max_cache_len=30))
