"""`splitcore.transformers.unpad` on tiny random encoders, against the same models on "eager"."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import peft
import pytest
import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForMultipleChoice,
    AutoModelForQuestionAnswering,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

import splitcore.transformers
import tiny_models
from splitcore._transformers import registry
from splitcore._transformers.pattern import Pattern
from splitcore._transformers.variants import variants
from splitcore.transformers import unpad
from tiny_models import COMMON, DENSE, LEFT_PADDED, TOKENS, assert_same_logits

calls = tiny_models.calls

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CONFIGS = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta", "electra"), DENSE | NO_DROPOUT),
    "distilbert": {
        **COMMON,
        **{"dim": 64, "n_layers": 2, "n_heads": 4, "hidden_dim": 64, "initializer_range": 0.2},
        **dict.fromkeys(("dropout", "attention_dropout", "qa_dropout", "seq_classif_dropout"), 0.0),
    },
    "modernbert": {
        **DENSE,
        **{"cls_token_id": 1, "sep_token_id": 2},
        **{"local_attention": 6, "global_attn_every_n_layers": 2},
    },
}
ENCODERS = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert"]
every_encoder = pytest.mark.parametrize("model_type", ENCODERS)

RIGHT_PADDED = LEFT_PADDED.flip(1)
WITH_HOLES = (torch.rand(3, 21, generator=torch.Generator().manual_seed(1)) < 0.6).long()
MASKS = {"right": RIGHT_PADDED, "left": LEFT_PADDED, "holes": WITH_HOLES}
INPUTS = {"input_ids": TOKENS * RIGHT_PADDED, "attention_mask": RIGHT_PADDED}
REAL = RIGHT_PADDED.bool()
REAL_TOKENS = int(REAL.sum())


def make_model(model_type, auto_class=AutoModel, attention="eager", **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**CONFIGS[model_type], **changes})
    return auto_class.from_config(config, attn_implementation=attention).eval()


def ours_and_eager(*arguments, **changes):
    eager = make_model(*arguments, **changes)
    return unpad(copy.deepcopy(eager)), eager


def passed_on():
    return splitcore.transformers.stats(reset=True).passed_on


def assert_packed(calls, tokens=REAL_TOKENS):
    """Checks that both layers ran on `tokens` tokens, with lengths and no dense mask."""
    assert [(call["layout"], len(call["k"])) for call in calls] == [("thd", tokens)] * 2
    assert all(call["bias"] is None and call["mask"].keep is None for call in calls)
    assert not passed_on()
    calls.clear()


def assert_same_gradients(ours, expected):
    for (name, mine), theirs in zip(ours.named_parameters(), expected.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            margin = 1e-4 * theirs.grad.abs().max() + 1e-5
            assert (mine.grad - theirs.grad).abs().max() <= margin, name


@every_encoder
@pytest.mark.parametrize("padding", MASKS)
def test_real_and_first_tokens_match_eager_and_the_rest_is_zero(model_type, padding, calls):
    has_window = model_type == "modernbert" and padding == "right"
    changes = {} if has_window else {"global_attn_every_n_layers": 1}
    ours, eager = ours_and_eager(model_type, **changes)
    mask = MASKS[padding]
    kept = mask.bool() | (torch.arange(21) == 0)
    out, expected = (each(TOKENS * mask, mask, output_hidden_states=True) for each in (ours, eager))
    assert_packed(calls, kept.sum())
    assert list(out) == list(expected)
    assert out.hidden_states[-1] is out.last_hidden_state
    for mine, theirs in zip(out.hidden_states, expected.hidden_states, strict=True):
        assert_same_logits(mine, theirs * kept[..., None])
    if "pooler_output" in expected:
        assert_same_logits(out.pooler_output, expected.pooler_output)


@every_encoder
def test_other_inputs(model_type, calls):
    ours, eager = ours_and_eager(model_type)
    embeddings = eager.get_input_embeddings()(TOKENS)
    for inputs in (
        {"input_ids": None, "inputs_embeds": embeddings},
        {"token_type_ids": TOKENS % 2, "position_ids": TOKENS},
        {"position_ids": TOKENS[:1], "attention_mask": RIGHT_PADDED.float()},
        {"attention_mask": REAL, "output_hidden_states": [1]},
    ):
        out, expected = (each(**INPUTS | inputs, return_dict=False) for each in (ours, eager))
        assert_packed(calls)
        assert (type(out), len(out)) == (tuple, len(expected))
        assert_same_logits(out[0][REAL], expected[0][REAL])
    assert_same_logits(out[-1][1][REAL], expected[-1][1][REAL])
    assert out[-1][0] is out[-1][2] is None


@every_encoder
@pytest.mark.parametrize(
    "auto_class",
    [AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoModelForMaskedLM],
)
def test_heads_have_eagers_loss_and_gradients(model_type, auto_class, calls):
    ours, eager = (model.train() for model in ours_and_eager(model_type, auto_class))
    labels = (TOKENS % 2).masked_fill(~REAL, -100)
    if auto_class is AutoModelForSequenceClassification:
        labels = labels[:, 0]
    with torch.enable_grad():
        out, expected = (each(**INPUTS, labels=labels) for each in (ours, eager))
        (out.loss + expected.loss).backward()
    assert_packed(calls)
    assert_same_logits(out.loss, expected.loss)
    assert_same_logits(out.logits[labels >= 0], expected.logits[labels >= 0])
    assert_same_gradients(ours, eager)


@every_encoder
def test_multiple_choice(model_type, calls):
    ours, eager = ours_and_eager(model_type, AutoModelForMultipleChoice)
    inputs = {name: tensor[None] for name, tensor in INPUTS.items()}
    assert_same_logits(ours(**inputs).logits, eager(**inputs).logits)
    assert_packed(calls)


@every_encoder
def test_padding_is_never_the_answer_to_a_question(model_type, calls):
    ours, eager = ours_and_eager(model_type, AutoModelForQuestionAnswering)
    for return_dict in (True, False):
        out = ours(**INPUTS, return_dict=return_dict)
        assert_packed(calls)
        for mine, theirs in zip(out[:2], eager(**INPUTS)[:2], strict=True):
            assert_same_logits(mine, theirs.masked_fill(~REAL, torch.finfo(torch.float32).min))


class OwnTagger(transformers.BertForTokenClassification):
    def forward(self, **inputs):
        return super().forward(**inputs)

    @classmethod
    def from_config(cls, config, **options):
        return cls._from_config(config, **options)


@pytest.mark.parametrize(
    ("auto_class", "targets"),
    [
        (AutoModelForQuestionAnswering, ("start_positions", "end_positions")),
        (AutoModelForMaskedLM, ("labels",)),
        (AutoModelForTokenClassification, ("labels",)),
        (OwnTagger, ("labels",)),
        (AutoModelForCausalLM, ("labels",)),
    ],
)
def test_a_loss_that_reads_padding_gets_it(auto_class, targets, calls):
    ours, eager = ours_and_eager("bert", auto_class)
    inputs = INPUTS | dict.fromkeys(targets, (TOKENS if "labels" in targets else TOKENS[:, 0]) % 2)
    assert_same_logits(ours(**inputs).loss, eager(**inputs).loss)
    assert passed_on() == {"unpad: loss": 1}
    calls.clear()
    ours(**INPUTS)
    assert_packed(calls)


@pytest.mark.parametrize("mask", [None, torch.ones_like(TOKENS)])
def test_a_batch_without_padding_runs_as_it_is(mask):
    ours, eager = ours_and_eager("modernbert")
    assert_same_logits(ours(TOKENS, mask)[0], eager(TOKENS, mask)[0])
    assert splitcore.transformers.stats() == splitcore.transformers.Stats(2, {})


def test_a_mask_of_ones_keeps_a_row_together_when_its_positions_restart():
    ours, eager = ours_and_eager("bert")
    inputs = {"attention_mask": torch.ones_like(TOKENS), "position_ids": torch.arange(21)[None] % 7}
    assert_same_logits(ours(TOKENS, **inputs)[0], eager(TOKENS, **inputs)[0])


ADDITIVE = torch.where(REAL, 0.0, -1e9)[:, None, None]
TOTALS = "cu_seq_lens_q", "cu_seq_lens_k"


@pytest.mark.parametrize(
    ("reason", "model_type", "changes", "inputs"),
    [
        ("mask", "bert", {}, {"attention_mask": ADDITIVE}),
        ("mask", "bert", {}, {"attention_mask": ADDITIVE.expand(3, 1, 21, 21)}),
        ("mask", "bert", {}, dict.fromkeys(TOTALS, torch.tensor([0, 21, 42, 63]))),
        ("empty row", "bert", {}, {"attention_mask": RIGHT_PADDED * torch.tensor([[1], [0], [1]])}),
        ("window", "modernbert", {}, {"attention_mask": LEFT_PADDED}),
        ("window", "modernbert", {}, {"attention_mask": WITH_HOLES}),
        ("output_attentions", "roberta", {}, {"output_attentions": True}),
        ("chunking", "distilbert", {"chunk_size_feed_forward": 3}, {}),
        ("dtype", "bert", {"dtype": torch.float64}, {}),
        ("decoder", "bert", {"is_decoder": True}, {}),
        (
            "decoder",
            "roberta",
            {"is_decoder": True, "add_cross_attention": True},
            {"encoder_hidden_states": torch.linspace(-1, 1, 960).view(3, 5, 64)},
        ),
    ],
)
def test_what_cannot_be_packed_runs_padded(reason, model_type, changes, inputs):
    ours, eager = ours_and_eager(model_type, **changes)
    out, expected = (each(**INPUTS | inputs) for each in (ours, eager))
    assert_same_logits(out[0], expected[0])
    assert_same_logits(out.attentions, expected.attentions)
    assert passed_on()[f"unpad: {reason}"] == 1


def test_another_device_or_attention_runs_padded():
    ours, eager = ours_and_eager("bert")
    on_meta = copy.deepcopy(ours).to("meta")
    assert on_meta(**{name: x.to("meta") for name, x in INPUTS.items()})[0].shape == (3, 21, 64)
    assert passed_on()["unpad: device"] == 1
    ours.set_attn_implementation("sdpa")
    assert_same_logits(ours(**INPUTS)[0], eager(**INPUTS)[0])
    assert passed_on() == {"unpad: other attention": 1}


def test_the_dense_mask_serves_an_attention_call_that_is_passed_on():
    wide_head = {"hidden_size": 1032, "num_attention_heads": 1, "initializer_range": 0.04}
    for model_type, mask in (("modernbert", RIGHT_PADDED), ("bert", WITH_HOLES)):
        ours, eager = ours_and_eager(model_type, **wide_head)
        out, expected = (each(TOKENS, mask)[0] for each in (ours, eager))
        assert passed_on() == {"shape": 2}
        assert_same_logits(out[:, 0], expected[:, 0])
        assert_same_logits(out[mask.bool()], expected[mask.bool()])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("model_type", "padding"), [("bert", "left"), ("modernbert", "right")])
def test_checkpointing_with_dropout(model_type, padding, reentrant, monkeypatch):
    monkeypatch.setattr(Pattern, "visible", lambda *_: pytest.fail("A dense mask was built"))
    dropout = dict.fromkeys(("attention_dropout", *NO_DROPOUT), 0.2)
    plain = unpad(make_model(model_type, AutoModelForSequenceClassification, **dropout)).train()
    checkpointed = copy.deepcopy(plain)
    checkpointed.activation_checkpointing_enable({"use_reentrant": reentrant})
    losses = []
    for seed, model in ((0, plain), (0, checkpointed), (1, copy.deepcopy(plain))):
        torch.manual_seed(seed)
        with torch.enable_grad():
            losses.append(model(TOKENS, MASKS[padding], labels=TOKENS[:, 0] % 2).loss)
            losses[-1].backward()
    assert losses[0] == losses[1] != losses[2]
    assert_same_gradients(checkpointed, plain)
    assert not passed_on()


def test_gradients_under_left_padding():
    ours, eager = ours_and_eager("roberta", AutoModelForSequenceClassification)
    for model in ours, eager:
        with torch.enable_grad():
            model(TOKENS * LEFT_PADDED, LEFT_PADDED, labels=TOKENS[:, 0] % 2).loss.backward()
    assert_same_gradients(ours, eager)
    assert not passed_on()


@pytest.mark.parametrize("model_type", ["bert", "modernbert"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_is_as_accurate_as_eagers(model_type, autocast, calls):
    ours, eager = ours_and_eager(model_type)
    exact = eager(**INPUTS)[0][REAL]
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out, expected = ((x if autocast else x.bfloat16())(**INPUTS)[0] for x in (ours, eager))
    assert_packed(calls)
    assert out.dtype == expected.dtype
    assert (out[REAL] - exact).abs().max() <= 2 * (expected[REAL] - exact).abs().max()


def test_threads_share_a_model():
    ours, eager = ours_and_eager("bert")
    barrier = Barrier(len(MASKS), timeout=60)
    ours.encoder.layer[1].register_forward_pre_hook(lambda *_: (barrier.wait(), None)[1])
    with ThreadPoolExecutor(len(MASKS)) as pool:
        results = pool.map(lambda mask: ours(TOKENS, mask).pooler_output, MASKS.values())
        for out, mask in zip(results, MASKS.values(), strict=True):
            assert_same_logits(out, eager(TOKENS, mask).pooler_output)


def test_the_model_looks_the_same_and_can_be_copied_and_saved(tmp_path, calls, monkeypatch):
    ours, eager = ours_and_eager("bert", AutoModelForTokenClassification, "sdpa")
    classes = type(ours), type(ours.bert)
    assert unpad(ours) is ours
    assert (type(ours), type(ours.bert)) == classes
    assert isinstance(ours, type(eager))
    assert (repr(ours), list(ours.state_dict())) == (repr(eager), list(eager.state_dict()))
    assert inspect.signature(ours.forward) == inspect.signature(eager.forward)

    pickled = pickle.dumps(ours)
    monkeypatch.delitem(variants, "splitcore")  # As in a process that has not called `register`.
    monkeypatch.setattr(registry, "_check", lambda *_: None)
    for twin in pickle.loads(pickled), copy.deepcopy(ours):
        assert_same_logits(twin(**INPUTS).logits[REAL], eager(**INPUTS).logits[REAL])
        assert_packed(calls)

    for name, model in (("ours", ours), ("eager", eager)):
        model.save_pretrained(tmp_path / name)
    for file in (tmp_path / "eager").iterdir():
        assert (tmp_path / "ours" / file.name).read_bytes() == file.read_bytes()


def test_a_name_keeps_its_options(calls):
    splitcore.transformers.register("splitcore-invariant", batch_invariant=True)
    unpad(make_model("bert", attention="splitcore-invariant"))(**INPUTS)
    assert all(call["batch_invariant"] for call in calls)
    assert_packed(calls)


@pytest.mark.parametrize("unpad_first", [False, True])
def test_lora(unpad_first, calls):
    def with_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="TOKEN_CLS", init_lora_weights=False)
        return peft.get_peft_model(model, config)

    ours, eager = (make_model("bert", AutoModelForTokenClassification) for _ in range(2))
    ours = with_lora(unpad(ours)) if unpad_first else unpad(with_lora(ours))
    eager = with_lora(eager)
    for model in ours, eager:
        with torch.enable_grad():
            model(**INPUTS, labels=(TOKENS % 2).masked_fill(~REAL, -100)).loss.backward()
    assert_packed(calls)
    assert_same_gradients(ours, eager)
    mixed = INPUTS | {"adapter_names": ["default", "__base__", "default"]}
    assert_same_logits(ours.eval()(**mixed).logits, eager.eval()(**mixed).logits)
    assert passed_on() == {"unpad: adapter_names": 1}


def test_compiled_and_exported_graphs_run_padded():
    ours, eager = ours_and_eager("bert", AutoModelForQuestionAnswering, num_hidden_layers=1)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    exported = torch.export.export(ours, (), INPUTS).module()
    for mask in MASKS.values():
        inputs = {"input_ids": TOKENS, "attention_mask": mask}
        for graph in compiled, exported:
            assert_same_logits(graph(**inputs).start_logits, eager(**inputs).start_logits)
    assert passed_on()["unpad: tracing"] == 2


def test_a_layer_that_is_compiled_alone_runs_packed(calls):
    ours, eager = ours_and_eager("modernbert")
    ours.layers[1].compile(backend="eager", fullgraph=True)
    assert_same_logits(ours(**INPUTS)[0], eager(**INPUTS)[0] * REAL[..., None])
    assert_packed(calls)


class OwnEncoder(transformers.BertModel):
    def forward(self, input_ids):
        return self.embeddings(input_ids)


def test_refusals_change_nothing():
    bert = make_model("bert")
    replaced = make_model("roberta")
    replaced.forward = replaced.forward
    dpr = transformers.DPRQuestionEncoder(transformers.DPRConfig(**DENSE))
    for other, message in (
        (make_model("electra"), "does not support ElectraModel"),
        (dpr, "does not support DPRQuestionEncoder"),
        (OwnEncoder(copy.deepcopy(bert.config)), "does not support OwnEncoder"),
        (replaced, "RobertaModel has had its forward replaced"),
    ):
        with pytest.raises(ValueError, match=message):
            unpad(torch.nn.ModuleList([bert, other]))
        assert (type(bert), bert.config._attn_implementation) == (transformers.BertModel, "eager")
    with pytest.raises(ValueError, match="Linear holds no encoder"):
        unpad(torch.nn.Linear(1, 1))
    with pytest.raises(TypeError, match="model is of type str"):
        unpad("bert-base-uncased")
