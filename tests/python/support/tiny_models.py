"""transformers models with random weights, and a record of their calls to the library."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import splitcore.transformers
from splitcore._torch.autograd import drop_in_attention
from splitcore._transformers import attention as adapter
from splitcore._transformers import operands, serving, shortcut

COMMON = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LAYERS = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
# Large weights give sharp attention, in which a wrong mask shows.
DENSE = {**COMMON, **LAYERS, "intermediate_size": 64, "initializer_range": 0.2}
GROUPED = {**DENSE, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS = {
    "llama": GROUPED,
    "qwen2": {**GROUPED, "head_dim": 64},
    "mistral": {**GROUPED, "sliding_window": 5},
    "gemma2": {**GROUPED, "sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {**GROUPED, "sliding_window": 5, "num_local_experts": 4},
    "deepseek_v3": {
        **DENSE,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
    },
    "gpt2": {**COMMON, **LAYERS, "initializer_range": 0.2},
    "bert": DENSE,
    "vit": {**DENSE, "image_size": 48},
    "whisper": {
        **COMMON,
        "d_model": 32,
        "init_std": 0.2,
        "num_mel_bins": 8,
        "max_source_positions": 15,
        "decoder_start_token_id": 1,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
    },
    "t5": {**COMMON, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2},
    "bloom": {**COMMON, **LAYERS, "initializer_range": 0.2},
    "mpnet": DENSE,
    "diffllama": GROUPED,
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"]},
}
DECODERS = ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3", "gpt2"]

TOKENS = torch.randint(2, 99, (3, 21), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(21) >= torch.tensor([[0], [4], [17]])).long()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The keys and the keywords of each call that reached the library."""
    seen = []

    def recorded(attend):
        def call(q, k, v, **options):
            seen.append({"k": k, "mask": splitcore.Mask(), "bias": None, **options})
            return attend(q, k, v, **options)

        return call

    def recorded_shortcut(module, q, k, v, mask, options):
        out = shortcut.try_shortcut(module, q, k, v, mask, options)
        if out is not None:
            keywords = {} if mask is None else mask.compact.keywords
            seen.append({"k": k, "mask": splitcore.Mask(), "bias": None, **keywords})
        return out

    monkeypatch.setattr(adapter, "try_shortcut", recorded_shortcut)
    for module in serving, operands:
        monkeypatch.setattr(module, "attention", recorded(splitcore.attention))
        monkeypatch.setattr(module, "drop_in_attention", recorded(drop_in_attention))
    splitcore.transformers.register()
    splitcore.transformers.stats(reset=True)
    with torch.no_grad():
        yield seen


def make_model(model_type, attention="splitcore", auto_class=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**CONFIGS[model_type], **changes})
    return auto_class.from_config(config, attn_implementation=attention).eval()


def ours_and_eager(model_type, auto_class=AutoModelForCausalLM):
    return [make_model(model_type, name, auto_class) for name in ("splitcore", "eager")]


def generate(model, count=8, **options):
    """The logits of each step of greedy or beam search from the padded batch."""
    inputs = {"input_ids": TOKENS, "attention_mask": LEFT_PADDED, **options}
    output = model.generate(
        **inputs, max_new_tokens=count, output_logits=True, return_dict_in_generate=True
    )
    return torch.stack(output.logits)


def random_operands(queries, keys, kv_heads=2):
    """q, k and v as the attention of a `GROUPED` model gets them."""
    generator = torch.Generator().manual_seed(0)
    k, v = torch.randn(2, 3, kv_heads, keys, 16, generator=generator)
    return torch.randn(3, 4, queries, 16, generator=generator), k, v


def assert_same_logits(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)
