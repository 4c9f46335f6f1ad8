"""`generate_batch` on our attention, against one request at a time under eager attention."""

from types import SimpleNamespace

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import splitcore.transformers
import tiny_models
from splitcore._transformers.attention import attention_forward
from splitcore._transformers.paged import Step
from tiny_models import DECODERS, TOKENS, assert_same_logits, make_model, ours_and_eager

calls = tiny_models.calls

# The last prompt reuses the pages of the first, whose 21 tokens take two steps to prefill.
PROMPTS = [
    TOKENS[0].tolist(),
    TOKENS[1, :2].tolist(),
    TOKENS[2, :7].tolist(),
    TOKENS[0, :13].tolist(),
]
NEW_TOKENS = 7


def check_generate_batch(model, eager, **options):
    batching = {"page_size": 4, "num_blocks": 32, "max_batch_tokens": 16, **options}
    results = model.generate_batch(
        PROMPTS,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(return_logprobs=True, **batching),
        warmup=False,
    )
    for prompt, result in zip(PROMPTS, results.values(), strict=True):
        assert len(result.generated_tokens) == NEW_TOKENS, result.error
        logits = eager(torch.tensor([prompt + result.generated_tokens])).logits[0]
        best = logits[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist()
        assert_same_logits(torch.tensor(result.logprobs), best.values.float())


def test_keys_read_from_a_pool_are_on_its_device():
    allocator = SimpleNamespace(index=0, layer_type="full", rows_per_token=2, tokens_per_page=4)
    options = {
        "read_index": [torch.arange(6)],
        "write_index": [torch.tensor([5])],
        "cu_seq_lens_q": torch.tensor([0, 1]),
        "cu_seq_lens_k": {"full": torch.tensor([0, 6])},
    }
    assert Step(allocator, options).read(torch.empty(8, 2, 16, device="meta")).is_meta


def batched(calls):
    """The recorded calls, less those of the plain forward pass that sizes the pool of pages."""
    return [call for call in calls if "q_lens" in call]


@pytest.mark.parametrize("model_type", sorted({*DECODERS} - {"deepseek_v3"}))
def test_decoding_reads_the_pool_in_place(model_type, calls):
    ours, eager = ours_and_eager(model_type)
    check_generate_batch(ours, eager)
    decoding = [call for call in batched(calls) if max(call["q_lens"]) == 1]
    assert max(len(call["q_lens"]) for call in decoding) == len(PROMPTS)
    assert all(call["page_table"] is not None for call in decoding)
    assert len({call["k"].untyped_storage().data_ptr() for call in decoding}) == 1
    assert ours.config._attn_implementation == "splitcore"


@pytest.mark.parametrize("model_type", ["deepseek_v3", "diffllama"])
def test_a_model_that_works_on_its_keys_gets_them_gathered(model_type, calls):
    check_generate_batch(*ours_and_eager(model_type))
    assert {call["page_table"] for call in batched(calls)} == {None}


def test_gradients_reach_the_values_that_go_through_the_pool():
    """`generate_batch` turns gradients off, so this turns them on again for one decode step.

    transformers' pool accepts only one write that needs a gradient, so few weights are trained.
    """
    ours, eager = ours_and_eager("llama")
    forward, gradients = ours.forward, []

    def last_layer(model):
        layer = model.model.layers[1].self_attn
        return [layer.q_proj.weight, layer.v_proj.weight]

    ours.requires_grad_(False)
    for weight in last_layer(ours):
        weight.requires_grad_()

    def forward_with_gradients(*arguments, **options):
        if "read_index" not in options or not len(options["read_index"][0]):
            return forward(*arguments, **options)
        with torch.enable_grad():
            output = forward(*arguments, **options)
            gradients.extend(torch.autograd.grad(output.logits.sum(), last_layer(ours)))
        return output

    ours.forward = forward_with_gradients
    (result,) = ours.generate_batch(
        PROMPTS[:1],
        GenerationConfig(max_new_tokens=2, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=32),
        warmup=False,
    ).values()
    cache = eager(TOKENS[:1]).cache
    with torch.enable_grad():
        logits = eager(torch.tensor([result.generated_tokens[:1]]), cache=cache).logits
        expected = torch.autograd.grad(logits.sum(), last_layer(eager))
    torch.testing.assert_close(gradients, expected, atol=1e-4, rtol=1e-4)
    assert not splitcore.transformers.stats().passed_on


def test_requests_that_wait_for_pages(calls):
    check_generate_batch(*ours_and_eager("llama"), num_blocks=9)
    assert max(len(call["q_lens"]) for call in batched(calls)) < len(PROMPTS)


def test_batches_padded_for_a_compiler(calls, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    options = {"varlen_compile_config": CompileConfig(), "q_padding_interval_size": 16}
    check_generate_batch(*ours_and_eager("gemma2"), **options)
    assert any(0 in call["q_lens"] for call in batched(calls))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_other_models_are_left_alone(attention, calls):
    check_generate_batch(make_model("mistral", attention), make_model("mistral", "eager"))
    assert not calls


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_what_the_kernel_cannot_serve_goes_to_eager(model_type):
    ours, eager = (model.double() for model in ours_and_eager(model_type))
    check_generate_batch(ours, eager)
    stats = splitcore.transformers.stats()
    assert (stats.served, list(stats.passed_on)) == (0, ["dtype"])


def test_a_layer_that_bypassed_the_pool_is_refused():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(ValueError, match="generate_batch"):
        attention_forward(torch.nn.Module(), x, x, x, None, read_index=[])
