"""A sample of the sweep over every model type. `model_sweep.py` runs them all."""

import pytest

from model_sweep import compare

SERVED = {
    "causal": ["llama", "gpt2", "qwen2", "phi3", "gpt_neox", "opt"],
    "window": ["mistral", "gemma2", "gemma3_text", "cohere2"],
    "window on both sides": ["modernbert", "t5gemma"],
    "chunks": ["llama4_text"],
    "sinks": ["gpt_oss"],
    "latent": ["deepseek_v3"],
    "selected keys": ["deepseek_v32"],
    "padding alone": ["bert", "wav2vec2"],
    "no mask": ["vit", "diffusion_gemma"],
    "position bias": ["t5"],
    "cross-attention": ["bart", "whisper"],
    "a mask that the model computes on": ["doge"],
    "beside recurrent layers": ["jamba", "lfm2"],
    "two towers": ["clip", "paligemma"],
    "a table of its own": ["git"],
    "a look-up by attribute": ["kosmos_2_5_vision_model"],
    "a request for weights that it keeps to itself": ["falcon"],
}


@pytest.mark.parametrize("model_type", [name for names in SERVED.values() for name in names])
def test_a_model_gives_the_results_of_eager(model_type):
    result = compare(model_type)
    assert result.verdict == "served", result


def test_a_model_that_always_returns_its_weights_gets_them_from_eager():
    result = compare("bridgetower")
    assert result.verdict == "passed on", result


@pytest.mark.parametrize("model_type", ["bloom", "mpnet", "mamba", "gemma4_audio"])
def test_a_model_that_cannot_call_us_is_right_and_gets_one_warning(model_type):
    result = compare(model_type)
    assert result.verdict == "warned", result
