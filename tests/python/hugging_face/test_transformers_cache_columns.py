"""A few large key columns, as Qwen2.5 has, cost a quantised `Cache` little accuracy."""

import copy
from typing import get_args

import pytest
import torch

import splitcore as sc
import tiny_models
from splitcore._quantized import Format
from splitcore.transformers import Cache, stats
from tiny_models import LEFT_PADDED, TOKENS, make_model

calls = tiny_models.calls
formats = pytest.mark.parametrize("format", get_args(Format))
SLOWEST_ROTARY_PAIR = [31, 63]


def biased_model(model_type, attention, bias, columns):
    """A model whose first layer adds `bias` to the given columns of each key head."""
    changes = {"head_dim": 64, "attention_bias": True, "initializer_range": 0.05}
    model = make_model(model_type, attention, **changes)
    model.model.layers[0].self_attn.k_proj.bias.view(-1, 64)[:, columns] = bias
    return model


def in_steps(model, cache, prompt, used):
    ends = range(prompt, TOKENS.shape[1] + 1)
    steps = [
        model(TOKENS[:, start:end], attention_mask=used[:, :end], cache=cache).logits
        for start, end in zip([0, *ends], ends, strict=False)
    ]
    return torch.cat(steps, 1)


def whole_prompt(model, cache, used):
    return in_steps(model, cache, TOKENS.shape[1], used)


def one_token_prompt(model, cache, used):
    return in_steps(model, cache, 1, used)


def after_a_crop(model, cache, used):
    cache.activate_past_recording()
    first = model(TOKENS[:, :16], attention_mask=used[:, :16], cache=cache).logits
    cache.crop(-10)
    rest = model(TOKENS[:, 6:], attention_mask=used, cache=cache).logits
    return torch.cat([first[:, :6], rest], 1)


def error(format, bias, model_type="qwen2", run=whole_prompt, padded=False, columns=None):
    """The largest error of a logit, over the largest logit of eager attention without a cache."""
    ours, eager = (
        biased_model(model_type, name, bias, columns or SLOWEST_ROTARY_PAIR)
        for name in ("splitcore", "eager")
    )
    used = LEFT_PADDED if padded else torch.ones_like(TOKENS)
    expected = eager(TOKENS, attention_mask=used).logits[used.bool()]
    got = run(ours, Cache(ours.config, format=format), used)[used.bool()]
    assert not stats().passed_on
    return (got - expected).abs().max() / expected.abs().max()


@formats
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"run": one_token_prompt},
        {"run": one_token_prompt, "padded": True},
        {"padded": True},
        {"run": after_a_crop},
        {"model_type": "gemma2", "run": after_a_crop},  # A soft cap and a window.
        {"model_type": "gpt_oss", "run": one_token_prompt},  # Sinks and a window.
        {"columns": [3, 20, 35]},
    ],
)
def test_the_error_is_at_most_twice_that_without_the_bias(case, format):
    assert error(format, 300, **case) <= 2 * error(format, 0, **case)


@pytest.mark.parametrize("bias", [-20, 50, 10_000])
def test_other_biases(bias):
    assert error("int8", bias) <= 2 * error("int8", 0)


@formats
def test_several_moderately_large_columns(format):
    pairs = [29, 30, 31, 61, 62, 63]
    assert error(format, 6, columns=pairs) <= 2 * error(format, 0)


def keys(count, large_column=None):
    tokens = torch.rand(2, 2, count, 64, generator=torch.Generator().manual_seed(count)) - 0.5
    if large_column is not None:
        tokens[..., large_column] = 300
    return tokens


@formats
def test_keys_without_a_large_column_are_stored_as_quantize_stores_them(format):
    stored, _ = Cache(format=format).update(keys(40), keys(40), 0)
    assert torch.equal(stored, sc.quantize(keys(40), format).dequantize())


def test_a_column_that_grows_later_is_exact_from_then_on():
    cache = Cache(format="int8")
    pieces = [keys(40), keys(1, large_column=5), keys(3, large_column=9), keys(2)]
    for piece in pieces:
        stored, _ = cache.update(piece, piece, 0)
    half_a_step = 0.5 / 127 / 2
    torch.testing.assert_close(stored + 0, torch.cat(pieces, 2), atol=1.01 * half_a_step, rtol=0)


def test_a_crop_forgets_the_columns_of_the_tokens_that_it_removes():
    cache = Cache(format="int8")
    cache.update(keys(40), keys(40), 0)
    untouched = copy.deepcopy(cache)
    cache.update(keys(3, large_column=5), keys(3), 0)
    cache.crop(-3)
    step = keys(2), keys(2), 0
    assert all(map(torch.equal, cache.update(*step), untouched.update(*step)))
