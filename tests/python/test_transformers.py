"""Tiny models with random weights, against their own eager attention."""

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import splitcore.transformers
from splitcore._transformers import attention as adapter
from splitcore._transformers.masks import LazyMask

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {**SIZES, "num_key_value_heads": 2, "head_dim": 16}
DECODERS = {
    "llama": GROUPED,
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {**GROUPED, "sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**GROUPED, "sliding_window": 5, "num_local_experts": 4},
    "gpt2": {name: size for name, size in SIZES.items() if name != "intermediate_size"},
}
TOKENS = torch.randint(2, 99, (3, 21), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(21) >= torch.tensor([[0], [4], [17]])).long()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The keywords of each call that reached the library."""
    seen = []

    def counted(*arrays, **options):
        seen.append(options)
        return splitcore.attention(*arrays, **options)

    monkeypatch.setattr(adapter, "attention", counted)
    splitcore.transformers.register()
    with torch.no_grad():
        yield seen


def both_models(auto_class, model_type, options):
    for implementation in ("splitcore", "eager"):
        torch.manual_seed(0)
        config = AutoConfig.for_model(model_type, **options)
        yield auto_class.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.parametrize("model_type", DECODERS)
def test_logits_of_a_padded_batch_with_no_dense_mask(model_type, calls):
    ours, eager = (
        model(TOKENS, attention_mask=LEFT_PADDED).logits[LEFT_PADDED.bool()]
        for model in both_models(AutoModelForCausalLM, model_type, DECODERS[model_type])
    )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
    assert [(call["bias"], call["mask"].keep.shape) for call in calls] == [
        (None, (3, 1, 1, 21))
    ] * 2


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 3}], ids=str
)
def test_generation(model_type, options, calls):
    ours, eager = (
        model.generate(TOKENS, attention_mask=LEFT_PADDED, max_new_tokens=8, **options)
        for model in both_models(AutoModelForCausalLM, model_type, DECODERS[model_type])
    )
    assert torch.equal(ours, eager)
    assert len(calls) == 2 * 8


def test_packed_sequences_go_through_a_dense_mask(calls):
    positions = torch.cat([torch.arange(8), torch.arange(13)])[None]
    ours, eager = (
        model(TOKENS[:1], position_ids=positions, use_cache=False).logits
        for model in both_models(AutoModelForCausalLM, "llama", GROUPED)
    )
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
    assert calls[0]["mask"].keep.shape == (1, 1, 21, 21)


@pytest.mark.parametrize(
    ("model_type", "options", "inputs", "call_count"),
    [
        ("bert", SIZES, {"input_ids": TOKENS, "attention_mask": LEFT_PADDED.flip(1)}, 2),
        (
            "vit",
            {**SIZES, "image_size": 32},
            {"pixel_values": torch.arange(3072.0).sin().view(1, 3, 32, 32)},
            2,
        ),
        (
            "t5",
            {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2},
            {
                "input_ids": TOKENS,
                "attention_mask": LEFT_PADDED,
                "decoder_input_ids": TOKENS[:, :7],
            },
            6,
        ),
    ],
)
def test_encoders(model_type, options, inputs, call_count, calls):
    ours, eager = (model(**inputs)[0] for model in both_models(AutoModel, model_type, options))
    torch.testing.assert_close(ours, eager, atol=1e-4, rtol=0)
    assert len(calls) == call_count


def test_a_model_that_does_arithmetic_on_the_mask_sees_the_additive_one():
    arguments = {"batch_size": 3, "q_length": 4, "kv_length": 21, "q_offset": 17}
    lazy, eager = (
        transformers.AttentionMaskInterface()[name](**arguments, attention_mask=LEFT_PADDED.bool())
        for name in ("splitcore", "eager")
    )
    assert isinstance(lazy, LazyMask)
    assert torch.equal(lazy[:, :, 1:] + 1, eager[:, :, 1:] + 1)


@pytest.mark.parametrize(
    "option", [{"dropout": 0.1}, {"indices": TOKENS}, {"output_attentions": True}]
)
def test_what_cannot_be_honoured_is_refused(option):
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(ValueError, match=next(iter(option))):
        adapter.attention_forward(torch.nn.Module(), x, x, x, None, **option)
