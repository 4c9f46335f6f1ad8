"""Whole models on vLLM's engine, against transformers."""

import numpy as np
import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSpeechSeq2Seq,
    AutoProcessor,
    DynamicCache,
)
from vllm import PoolingParams, SamplingParams
from vllm.config import PoolerConfig

import splitcore as sc
from engines import (
    SMOL,
    engine,
    generate,
    largest_error,
    log_probabilities,
    random_prompts,
    smol_replies,
    tiny_model,
)
from splitcore import _native


@pytest.fixture
def calls(monkeypatch):
    """Records each plan that the extension makes and each that runs, and counts cache writes."""
    calls = {"plan": [], "run": [], "write_kv": []}

    def record(owner, name, note):
        original = getattr(owner, name)

        def recording(*arguments, **options):
            calls[name].append(note(*arguments, **options))
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, recording)

    record(_native, "plan", lambda q_lens, kv_lens, **_: (q_lens, kv_lens))
    record(sc.Plan, "run", lambda plan, *_, **__: plan)
    record(_native, "write_kv", lambda **_: None)
    return calls


def replies(results):
    return [list(result.outputs[0].token_ids) for result in results]


def test_a_pretrained_model_gives_transformers_tokens(calls):
    prompts, expected = smol_replies()
    with engine(SMOL) as llm:
        calls["plan"].clear()
        assert replies(generate(llm, prompts)) == expected
        # Each of the 30 layers wrote and attended in each step, and they all ran one plan.
        steps = len(calls["plan"])
        assert len(calls["run"]) == len(calls["write_kv"]) == 30 * steps > 0
        assert all(len(set(calls["run"][at : at + 30])) == 1 for at in range(0, 30 * steps, 30))
        # A step mixed decode with a later chunk of a prompt.
        assert any(
            1 in q_lens and any(1 < q < kv for q, kv in zip(q_lens, kv_lens, strict=True))
            for q_lens, kv_lens in calls["plan"]
        )

        again = generate(llm, prompts)
        assert again[1].num_cached_tokens >= len(prompts[1]) - 16
        assert replies(again) == expected


WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
GEMMA2 = {**GROUPED, **WINDOWS, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4}
SHARING = {
    **GROUPED,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
}


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        pytest.param("gemma2", GEMMA2, {}, id="windows-and-soft-cap"),
        pytest.param("gemma2", GEMMA2, {"enforce_eager": False}, id="compiled"),
        pytest.param("bloom", {}, {}, id="alibi"),
        pytest.param("granite_swa", {"num_key_value_heads": 2, **WINDOWS}, {}, id="sinks"),
        pytest.param("gemma4_text", SHARING, {}, id="kv-sharing"),
        pytest.param("gemma4_text", SHARING, {"kv_sharing_fast_prefill": True}, id="fast-prefill"),
    ],
)
def test_tiny_models(model_type, config, settings, tmp_path, calls):
    model = tiny_model(tmp_path, model_type, **config)
    with engine(tmp_path, skip_tokenizer_init=True, **settings) as llm:
        compilation = llm.llm_engine.vllm_config.compilation_config
        is_compiled = compilation.mode != 0 and compilation.backend == "inductor"
        assert is_compiled == ("enforce_eager" in settings)
        assert largest_error(llm, model) < 1e-3
        assert largest_error(llm, model) < 1e-3  # Now the prompts are in the prefix cache.
    # vLLM puts the three layers with windows in three groups, which must still share a plan.
    steps, kinds = len(calls["run"]) // 4, len(set(config.get("layer_types", [None])))
    if "kv_sharing_fast_prefill" in settings:
        kinds *= 2  # The layers that share a cache get only each request's last query.
    assert 0 < len(set(calls["run"])) <= kinds * steps


K_SCALE, V_SCALE = 0.0125, 0.003  # The second saturates the larger values.


class Fp8Cache(DynamicCache):
    def update(self, k, v, *arguments):
        k, v = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in ((k, K_SCALE), (v, V_SCALE))
        )
        return super().update(k, v, *arguments)


def test_an_fp8_cache(tmp_path):
    # With one layer, the two sides' keys and values are too close to round differently.
    model = tiny_model(tmp_path, "llama", num_hidden_layers=1, **GROUPED)

    def set_scales(served):
        layer = served.model.layers[0].self_attn.attn
        layer._k_scale.fill_(K_SCALE)
        layer._v_scale.fill_(V_SCALE)

    with engine(tmp_path, skip_tokenizer_init=True, kv_cache_dtype="fp8") as llm:
        llm.apply_model(set_scales)
        assert largest_error(llm, lambda tokens: model(tokens, past_key_values=Fp8Cache())) < 1e-3
        assert largest_error(llm, model) > 0.05


MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.parametrize("name", [MINILM, "modernbert"])
def test_encoders(name, tmp_path, calls):
    if name == "modernbert":  # Two layers in three have a window on both sides.
        ids = dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 1)
        model, name = tiny_model(tmp_path, name, AutoModel, local_attention=16, **ids), tmp_path
    else:
        model = AutoModel.from_pretrained(name)
    prompts = random_prompts()
    settings = {"max_num_batched_tokens": 256, "pooler_config": PoolerConfig(task="token_embed")}
    with engine(name, runner="pooling", tokenizer=MINILM, **settings) as llm:
        results = llm.encode(
            [{"prompt_token_ids": p} for p in prompts],
            PoolingParams(use_activation=False),
            pooling_task="token_embed",
        )
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(result.outputs.data, expected, rtol=0, atol=1e-4)
    assert calls["run"]
    assert not calls["write_kv"]


def test_a_bfloat16_model(tmp_path):
    model = tiny_model(tmp_path, "llama", **GROUPED).bfloat16().float()
    with engine(tmp_path, skip_tokenizer_init=True, dtype="bfloat16") as llm:
        error = largest_error(llm, model)
        rounded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
        results = generate(llm, random_prompts(), detokenize=False)
    # The bound is twice the error of transformers itself in bfloat16.
    pairs = [[log_probabilities(m, result) for m in (model, rounded)] for result in results]
    assert error < 2 * max((a - b).gather(1, a.topk(5).indices).abs().max() for a, b in pairs)


def test_cross_attention():
    name = "openai/whisper-tiny"
    model, processor = (
        AutoModelForSpeechSeq2Seq.from_pretrained(name),
        AutoProcessor.from_pretrained(name),
    )
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    time = np.arange(16000, dtype=np.float32) / 16000
    sounds = [np.sin(2000 * time * time), np.sign(np.sin(700 * time)) * time]
    with engine(name, max_num_batched_tokens=1500, max_num_seqs=2) as llm:
        results = llm.generate(
            [{"prompt": start, "multi_modal_data": {"audio": (x, 16000)}} for x in sounds],
            SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0),
        )
    for sound, result in zip(sounds, results, strict=True):
        reply = result.outputs[0]
        features = processor(sound, sampling_rate=16000, return_tensors="pt").input_features
        tokens = torch.tensor([[*result.prompt_token_ids, *reply.token_ids[:-1]]])
        best = model(features, decoder_input_ids=tokens).logits[0, -6:].log_softmax(-1).max(-1)
        assert list(reply.token_ids) == best.indices.tolist()
        ours = [
            top[token].logprob for top, token in zip(reply.logprobs, reply.token_ids, strict=True)
        ]
        np.testing.assert_allclose(ours, best.values.detach(), atol=1e-3)
