"""Training on our attention, against the gradients of each model's own eager attention."""

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from transformers import DynamicCache, StaticCache, masking_utils

import tiny_models
from splitcore._transformers.attention import attention_forward
from splitcore._transformers.eager import usual_attention
from splitcore.transformers import Cache, Stats, stats
from tiny_models import CONFIGS, LEFT_PADDED, TOKENS, make_model, ours_and_eager, random_operands

calls = tiny_models.calls

AUTO_CLASSES = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}
# The rows hold three documents, two and one. The second row starts in the middle of a document.
POSITIONS = torch.tensor([[*range(8), 0, *range(12)], [*range(5, 11), *range(15)], [*range(21)]])
ADDITIVE = masking_utils.eager_mask(3, 21, 21, attention_mask=LEFT_PADDED.bool())
INPUTS = {
    "unpadded": {},
    "left": {"attention_mask": LEFT_PADDED},
    "right": {"attention_mask": LEFT_PADDED.flip(1)},
    "packed": {"position_ids": POSITIONS, "use_cache": False},
    "additive": {"attention_mask": ADDITIVE},
    "additive -1e9": {"attention_mask": ADDITIVE.clamp(min=-1e9)},
}


@pytest.fixture(autouse=True)
def _gradients_enabled(calls):
    with torch.enable_grad():
        yield


def build(model_type, attention="splitcore", **changes):
    auto_class = AUTO_CLASSES.get(model_type, transformers.AutoModelForCausalLM)
    if model_type == "t5":
        changes["decoder_start_token_id"] = 1
    return make_model(model_type, attention, auto_class, **changes)


def gradients_of(model):
    return {name: x.grad for name, x in model.named_parameters() if x.grad is not None}


def train_once(model, **inputs):
    """The parameters' gradients for a loss on every token, padding included."""
    torch.manual_seed(1)
    model(TOKENS, labels=TOKENS, **inputs).loss.backward()
    return gradients_of(model)


def assert_same_gradients(ours, expected):
    """Each gradient may be off by 1e-4 of its own largest value, plus 1e-6."""
    assert ours.keys() == expected.keys() != set()
    for name, gradient in expected.items():
        assert (ours[name] - gradient).abs().max() <= 1e-4 * gradient.abs().max() + 1e-6, name


@pytest.mark.parametrize(
    ("model_type", "case"),
    [
        *((name, case) for name in ("llama", "gemma2", "gpt_oss") for case in INPUTS),
        *((name, case) for name in ("t5", "bert") for case in ("unpadded", "left", "right")),
        ("deepseek_v3", "packed"),
    ],
)
def test_parameter_gradients_are_eagers(model_type, case):
    models = (build(model_type, name) for name in ("splitcore", "eager"))
    assert_same_gradients(*(train_once(model, **INPUTS[case]) for model in models))
    assert stats() == Stats(6 if model_type == "t5" else 2, {})


def test_a_position_bias_gets_eagers_gradient_from_rows_that_see_no_key():
    models = (build("t5", name) for name in ("splitcore", "eager"))
    assert_same_gradients(*(train_once(x, decoder_attention_mask=LEFT_PADDED) for x in models))
    assert stats() == Stats(6, {})


def test_only_the_sinks_are_trained():
    models = ours_and_eager("gpt_oss")
    for model in models:
        model.requires_grad_(False).model.layers[1].self_attn.sinks.requires_grad_()
    assert_same_gradients(*map(train_once, models))
    assert stats() == Stats(2, {})


def test_second_derivatives_are_eagers():
    models = ours_and_eager("gemma2")
    for model in models:
        loss = model(TOKENS, attention_mask=LEFT_PADDED, labels=TOKENS).loss
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(gradient.square().sum() for gradient in first).backward()
    assert_same_gradients(*map(gradients_of, models))
    assert stats() == Stats(2, {})


def test_autocast():
    def flat_gradient(attention, is_enabled):
        model = build("llama", attention)
        with torch.autocast("cpu", torch.bfloat16, enabled=is_enabled):
            loss = model(TOKENS, attention_mask=LEFT_PADDED, labels=TOKENS).loss
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, [*model.parameters()])])

    exact = flat_gradient("eager", False)
    ours, eager = ((flat_gradient(name, True) - exact).norm() for name in ("splitcore", "eager"))
    assert ours < 2 * eager
    assert stats() == Stats(2, {})


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_dropout_applies_in_training_mode_and_follows_the_seed(model_type, calls):
    model = build(model_type, attention_dropout=0.25).train()

    def logits(seed):
        torch.manual_seed(seed)
        return model(TOKENS).logits

    assert torch.equal(logits(0), logits(0))
    assert not torch.equal(logits(0), logits(1))
    model.eval()
    assert torch.equal(logits(0), logits(1))
    assert [call.get("dropout") for call in calls] == [0.25] * 8 + [None] * 4
    assert stats() == Stats(12, {})


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    ("model_type", "case"),
    [("gpt2", "left"), ("gpt2", "packed"), ("gpt2", "additive"), ("bert", "left"), ("t5", "left")],
)
def test_checkpointing_with_dropout_changes_no_gradient(model_type, case, use_reentrant, calls):
    plain, checkpointed = (build(model_type).train() for _ in range(2))
    checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    inputs = {"use_cache": False, **INPUTS[case]}
    assert_same_gradients(train_once(checkpointed, **inputs), train_once(plain, **inputs))
    assert {call["dropout"] for call in calls} == {0.1}
    assert not stats().passed_on


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_that_offloads_a_copy_of_the_mask(use_reentrant):
    plain, checkpointed = (build("gpt2").train() for _ in range(2))
    checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    inputs = {"use_cache": False, **INPUTS["left"]}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x), lambda x: x
    ):
        gradients = train_once(checkpointed, **inputs)
    assert_same_gradients(gradients, train_once(plain, **inputs))


def test_a_mask_that_the_model_changed_is_honoured():
    mask = transformers.AttentionMaskInterface()["splitcore"](3, 21, 21)
    copy = mask.clone()
    for changed in mask, copy:
        changed[..., 1] = -torch.inf
        ours, eager = (
            attend(torch.nn.Module(), *random_operands(21, 21), changed)[0]
            for attend in (attention_forward, usual_attention)
        )
        torch.testing.assert_close(ours, eager)


def test_checkpointing_when_a_later_layer_reads_the_mask():
    def gradient(run):
        q, k, v = (x.requires_grad_() for x in random_operands(21, 21))
        make_mask = transformers.AttentionMaskInterface()["splitcore"]
        mask = make_mask(3, 21, 21, attention_mask=LEFT_PADDED.bool())
        torch.manual_seed(0)
        out = run(lambda q: attention_forward(torch.nn.Module(), q, k, v, mask, dropout=0.5)[0], q)
        assert mask.amax() == 0
        return torch.autograd.grad(out.square().sum(), q)[0]

    checkpointed = gradient(lambda layer, q: checkpoint(layer, q, use_reentrant=False))
    assert torch.equal(checkpointed, gradient(lambda layer, q: layer(q)))


def test_checkpointing_when_a_hook_collects_the_weights(monkeypatch):
    """YOLOS does not pass `output_attentions` on, so its layers' second run cannot see it."""
    monkeypatch.setitem(CONFIGS, "yolos", {**CONFIGS["bert"], "image_size": [32, 32]})
    image = torch.arange(3072.0).sin().view(1, 3, 32, 32)
    models = ours_and_eager("yolos", transformers.AutoModel)
    for model in models:
        model.train().activation_checkpointing_enable()
        torch.manual_seed(0)
        model(image, output_attentions=True).last_hidden_state[..., 0].sum().backward()
    assert_same_gradients(*map(gradients_of, models))
    assert stats() == Stats(0, {"output_attentions": 4})


def test_a_learned_scale_goes_to_eager():
    scale = torch.tensor(0.3, requires_grad=True)
    ours, eager = (
        attend(torch.nn.Module(), *random_operands(5, 9), None, scaling=scale)[0].square().sum()
        for attend in (attention_forward, usual_attention)
    )
    assert torch.autograd.grad(ours, scale) == torch.autograd.grad(eager, scale)
    assert stats() == Stats(0, {"gradients": 1})


def train_in_three_calls(model, cache):
    outputs = [model(part, cache=cache).logits for part in TOKENS.split([9, 11, 1], 1)]
    torch.cat(outputs, 1).square().mean().backward()
    return gradients_of(model)


@pytest.mark.parametrize("trained", ["", "q_proj", "v_proj"], ids=["all", "q", "v"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_gradients_through_our_cache(format, trained):
    """If only `q_proj` is trained, the first layer's tokens stay in place or stay quantised."""
    ours, eager = ours_and_eager("gemma2")
    for model in ours, eager:
        for name, weight in model.named_parameters():
            weight.requires_grad_(trained in name)
    got = train_in_three_calls(ours, Cache(ours.config, format=format))
    expected = train_in_three_calls(eager, DynamicCache(config=eager.config))
    assert got.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (got[name] - gradient).norm() <= (0.05 if format else 1e-4) * gradient.norm(), name
    assert stats() == Stats(6, {})


def test_a_static_cache_may_be_written_again_before_the_backward_pass():
    models = ours_and_eager("llama")
    assert_same_gradients(*(train_in_three_calls(x, StaticCache(x.config, 24)) for x in models))
    assert stats() == Stats(6, {})


@pytest.mark.parametrize(
    ("model_type", "case"),
    [("llama", "unpadded"), ("llama", "left"), ("llama", "packed"), ("gpt_oss", "left")],
)
def test_a_hook_may_change_the_result_in_place(model_type, case):
    def silence_a_head(module, inputs):
        inputs[0][..., :16] = 0

    models = ours_and_eager(model_type)
    for model in models:
        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(silence_a_head)
    assert_same_gradients(*(train_once(model, **INPUTS[case]) for model in models))
    assert stats() == Stats(2, {})


def test_batched_gradients_with_left_padding():
    def gradients(model):
        loss = model(TOKENS, labels=TOKENS, **INPUTS["left"]).loss
        names, weights = zip(*model.named_parameters(), strict=True)
        found = torch.autograd.grad(loss, weights, torch.tensor([1.0, -2]), is_grads_batched=True)
        return dict(zip(names, found, strict=True))

    assert_same_gradients(*map(gradients, ours_and_eager("llama")))


@pytest.mark.parametrize(
    ("case", "use_reentrant"), [("additive", None), ("gap", None), ("gap", False), ("gap", True)]
)
def test_the_mask_may_be_overwritten_before_the_backward_pass(case, use_reentrant):
    models = ours_and_eager("llama")
    for model in models:
        if use_reentrant is not None:
            model.train().activation_checkpointing_enable({"use_reentrant": use_reentrant})
        mask = ADDITIVE.clone() if case == "additive" else LEFT_PADDED.bool() & (TOKENS % 5 > 0)
        loss = model(TOKENS, labels=TOKENS, attention_mask=mask, use_cache=False).loss
        mask.fill_(1)
        loss.backward()
    assert_same_gradients(*map(gradients_of, models))
    assert not stats().passed_on


def test_layers_share_one_copy_of_a_float_mask(calls):
    train_once(build("llama"), **INPUTS["additive"])
    first, second = (call["bias"].data_ptr() for call in calls)
    assert first == second != ADDITIVE.data_ptr()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_dispatch_mode_around_the_backward_pass_of_a_checkpoint(use_reentrant):
    plain, checkpointed = (build("gpt2").train() for _ in range(2))
    checkpointed.activation_checkpointing_enable({"use_reentrant": use_reentrant})
    inputs = {"use_cache": False, **INPUTS["left"]}
    torch.manual_seed(1)
    loss = checkpointed(TOKENS, labels=TOKENS, **inputs).loss
    with FlopCounterMode(display=False):
        loss.backward()
    assert_same_gradients(gradients_of(checkpointed), train_once(plain, **inputs))


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min])
def test_a_position_bias_that_is_very_low_at_every_visible_key(low):
    def results(attend):
        inputs = [x.requires_grad_() for x in random_operands(21, 21)]
        mask = transformers.AttentionMaskInterface()["splitcore"](3, 21, 21)
        bias = torch.zeros(1, 4, 21, 21)
        bias[..., :4] = low
        out, _ = attend(torch.nn.Module(), *inputs, mask, position_bias=bias)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    ours, eager = map(results, (attention_forward, usual_attention))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
    assert stats() == Stats(1, {})
