"""`Cache`, against the stock dynamic cache under eager attention."""

import copy
import random
from itertools import pairwise
from typing import get_args

import pytest
import torch
import transformers
from transformers import DynamicCache, EncoderDecoderCache

import splitcore as sc
import splitcore.torch
import tiny_models
from splitcore._quantized import Format
from splitcore.transformers import Cache
from tiny_models import DECODERS, TOKENS, assert_same_logits, generate, make_model, ours_and_eager

calls = tiny_models.calls


def rounded(x, format):
    return x if format is None else sc.quantize(x, format).dequantize().to(x.dtype)


class ReplayingCache(DynamicCache):
    """A stock cache that stores the tokens given to `source`, rounded to the format.

    It ignores its own tokens, which may differ in their last bit and so round to another code.
    """

    def __init__(self, source, config, format):
        super().__init__(config=config)
        self.tokens = []
        update = source.update

        def recorded(keys, values, *arguments, **options):
            self.tokens.append((rounded(keys, format), rounded(values, format)))
            return update(keys, values, *arguments, **options)

        source.update = recorded

    def update(self, _keys, _values, *arguments, **options):
        return super().update(*self.tokens.pop(0), *arguments, **options)


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("model_type", DECODERS)
def test_generation(model_type, beams, calls):
    ours, eager = ours_and_eager(model_type)
    logits = generate(ours, num_beams=beams, cache=Cache(ours.config))
    assert_same_logits(logits, generate(eager, num_beams=beams))
    assert len(calls) == 2 * 8


@pytest.mark.parametrize("format", get_args(Format))
def test_our_attention_reads_the_codes(format, calls):
    ours, eager = ours_and_eager("gemma2")
    cache = Cache(ours.config, format=format)
    replay = ReplayingCache(cache, ours.config, format)
    logits = generate(ours, num_beams=2, cache=cache)
    # With int8, the kernels round q and the weights to 16 bits.
    tolerance = 1e-3 if format == "int8" else 1e-4
    expected = generate(eager, num_beams=2, cache=replay)
    torch.testing.assert_close(logits, expected, atol=tolerance, rtol=0)
    assert [call["k"].format for call in calls] == [format] * 2 * 8


@pytest.mark.parametrize("format", [None, "fp8_e4m3"])
@pytest.mark.parametrize(
    ("model_type", "attention"),
    [
        ("mistral", "eager"),
        ("mistral", "sdpa"),
        ("bloom", "eager"),
        # These two models compute on the cache's keys or values before they call attention.
        ("deepseek_v3", "splitcore"),
        ("diffllama", "splitcore"),
        ("lfm2", "splitcore"),  # Its convolution keeps a stock layer.
    ],
)
def test_other_readers_get_the_stored_values(model_type, attention, format):
    model = make_model(model_type, attention)
    cache = Cache(model.config, format=format)
    replay = ReplayingCache(cache, model.config, format)
    with torch.inference_mode():
        logits = generate(model, cache=cache)
    assert_same_logits(logits, generate(make_model(model_type, "eager"), cache=replay))


def test_a_quantised_cache_under_the_patched_sdpa():
    model = make_model("llama", "sdpa")
    unpatched = generate(model, cache=Cache(model.config, format="int8"))
    with splitcore.torch.patch():
        patched = generate(model, cache=Cache(model.config, format="int8"))
    # A key that differs in its last bit may round to the next code.
    torch.testing.assert_close(patched, unpatched, atol=1e-2, rtol=0)


def test_an_encoder_decoder(calls):
    ours, eager = ours_and_eager("t5", transformers.AutoModelForSeq2SeqLM)
    options = {"num_beams": 2, "decoder_start_token_id": 1}
    logits = generate(ours, cache=EncoderDecoderCache(Cache(), Cache()), **options)
    assert_same_logits(logits, generate(eager, **options))
    assert len(calls) == 2 + 4 * 8
    with pytest.raises(ValueError, match="EncoderDecoderCache"):
        Cache(ours.config)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_assisted_generation_crops_rejected_drafts(model_type):
    ours, eager = ours_and_eager(model_type)
    assistant = make_model("llama", hidden_size=32)
    options = {"input_ids": TOKENS[:1], "max_new_tokens": 8}
    tokens = ours.generate(**options, cache=Cache(ours.config), assistant_model=assistant)
    assert torch.equal(tokens, eager.generate(**options))


@pytest.mark.parametrize("format", [None, "int4"])
def test_a_prompt_is_reused_from_a_copy(format):
    model = make_model("gemma2")
    whole = model(TOKENS, cache=Cache(model.config, format=format)).logits
    prompt = Cache(model.config, format=format)
    with torch.inference_mode():
        model(TOKENS[:, :9], cache=prompt)
    model(TOKENS[:, :5], cache=copy.deepcopy(prompt))
    assert_same_logits(model(TOKENS[:, 9:], cache=prompt).logits, whole[:, 9:])


@pytest.mark.parametrize("recording", [False, True])
@pytest.mark.parametrize("format", [None, "int4", "mxfp8"])
def test_random_operations_match_the_stock_cache(format, recording):
    config = make_model("gemma2").config
    rng = random.Random(0)
    torch.manual_seed(0)
    caches = ours, stock = Cache(config, format=format), DynamicCache(config=config)
    for cache in caches * recording:
        cache.activate_past_recording()
    batch = 2
    for _ in range(60):
        count = rng.choice([1, 1, 3, 40, 150])
        for layer in range(2):
            assert ours.get_mask_sizes(count, layer) == stock.get_mask_sizes(count, layer)
            # The values are uniform, because an int4 cache keeps a column exact if it stands out.
            k, v = (torch.rand(batch, 2, count, width).bfloat16() - 0.5 for width in (35, 6))
            expected = stock.update(rounded(k, format), rounded(v, format), layer)
            assert all(map(torch.equal, ours.update(k, v, layer), expected))
        rows = torch.randint(batch, (rng.choice([batch, 3]),))
        name, *arguments = rng.choice(
            [("reorder_cache", rows), ("batch_select_indices", rows)] * 4
            + [("batch_repeat_interleave", 2), ("reset",)]
            + [("crop", -rng.randrange(count))] * 8 * recording
        )
        for cache in caches:
            getattr(cache, name)(*arguments)
        assert ours.get_seq_length() == stock.get_seq_length()
        if name != "reset":
            for layer, expected in zip(ours.layers, stock.layers, strict=True):
                assert torch.equal(layer.keys, expected.keys)
                assert torch.equal(layer.values.flatten(1), expected.values.flatten(1))
            batch = len(stock.layers[0].keys)


def test_growth_is_amortised_and_a_window_stays_small():
    cache = Cache(make_model("gemma2").config)
    token, prompt = torch.ones(1, 1, 1, 1), torch.ones(1, 1, 500, 1)
    window, full = (
        [cache.update(x, x, layer)[0].untyped_storage() for x in [prompt] + [token] * 2000]
        for layer in range(2)
    )
    assert sum(a.data_ptr() != b.data_ptr() for a, b in pairwise(full)) < 16
    assert max(storage.nbytes() for storage in window[1:]) < 32 * token.nbytes


def test_bad_use_is_refused_and_changes_nothing():
    model = make_model("mistral")
    with pytest.raises(ValueError, match="format is 'int3'"):
        Cache(model.config, format="int3")
    with pytest.raises(TypeError, match="config is a str"):
        Cache("int8")
    with pytest.raises(ValueError, match="cannot be quantised"):
        Cache(transformers.AutoConfig.for_model("falcon_h1"), format="int8")
    cache = Cache(model.config)
    model(TOKENS[:, :20], cache=cache)
    with pytest.raises(ValueError, match=r"shape \[1, 2, 1, 16\]"):
        model(TOKENS[:1, 20:], cache=cache)
    with pytest.raises(ValueError, match="left the window"):
        cache.crop(-1)
    with pytest.raises(ValueError, match="expected -n"):
        cache.crop(3)
    assert_same_logits(model(TOKENS[:, 20:], cache=cache).logits, model(TOKENS).logits[:, 20:])
