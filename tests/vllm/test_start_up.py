"""What the plugin refuses, through vLLM's own loading of plugins and layers."""

import os
import subprocess
import sys

import pytest
import vllm
from vllm.config import KVTransferConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform

from engines import SMOL, engine, largest_error, tiny_model
from layers import make_layer, model_context


@pytest.fixture
def plugins_load_again(monkeypatch):
    monkeypatch.setattr("vllm.plugins.plugins_loaded", False)


@pytest.mark.usefixtures("plugins_load_again")
@pytest.mark.parametrize("version", ["0.32.0", "0.33.1", "0.33.0rc1", "0.34.0+cpu"])
def test_an_untested_version_stops_the_engine(version, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", version)
    with pytest.raises(ImportError, match=r"vLLM's version is .*; expected 0\.33\.0"):
        vllm.LLM(SMOL)


@pytest.mark.usefixtures("plugins_load_again")
def test_the_cpu_build_counts_as_the_same_version(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", vllm.__version__ + "+cpu")
    with model_context() as config:
        assert type(make_layer(Attention, config).impl).__name__ == "SplitcoreImpl"


@pytest.mark.usefixtures("plugins_load_again")
def test_another_platform_is_refused(monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_cpu", lambda self: False)
    with pytest.raises(NotImplementedError, match="platform, only its CPU one"):
        EngineArgs(SMOL)


def test_without_the_variable_vllm_keeps_its_own_back_end():
    code = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "from vllm.v1.attention.backends.registry import AttentionBackendEnum as backends;"
        "assert not any(backend.is_overridden() for backend in backends);"
        "assert 'splitcore.vllm' in sys.modules and 'splitcore._vllm' not in sys.modules"
    )
    others = {name: value for name, value in os.environ.items() if name != "SPLITCORE_VLLM"}
    subprocess.run([sys.executable, "-c", code], env=others, check=True)


CONNECTOR = KVTransferConfig(kv_connector="ExampleConnector", kv_role="kv_both")


@pytest.mark.parametrize(
    ("settings", "layer", "message"),
    [
        ({"kv_transfer_config": CONNECTOR}, {}, "does not support KV connectors"),
        ({"kv_offloading_size": 1}, {}, "does not support KV connectors or KV offloading"),
        ({"hf_overrides": {"is_mm_prefix_lm": True}}, {}, "image tokens see each other"),
        ({"hf_overrides": {"rswa_window": 8}}, {}, "reference sliding window"),
        ({"kv_cache_dtype": "int8_per_token_head"}, {}, "int8_per_token_head is not supported"),
        ({}, {"use_alibi_sqrt": True}, "use_alibi_sqrt is not supported"),
        ({}, {"head_size": 2048}, "head_dim is 2048"),
    ],
)
def test_a_layer_refuses_what_it_cannot_honour(settings, layer, message):
    with (
        model_context(**settings) as config,
        pytest.raises((NotImplementedError, ValueError), match=message),
    ):
        make_layer(Attention, config, **layer)


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_context_parallelism_is_refused(phase):
    with model_context() as config:
        setattr(config.parallel_config, f"{phase}_context_parallel_size", 2)
        with pytest.raises(NotImplementedError, match="context parallelism"):
            make_layer(Attention, config)


def test_batch_invariance_is_refused(monkeypatch):
    with model_context() as config:
        monkeypatch.setattr(vllm.envs, "VLLM_BATCH_INVARIANT", True)
        with pytest.raises(NotImplementedError, match="VLLM_BATCH_INVARIANT"):
            make_layer(Attention, config)


def test_an_mla_model_stops_the_engine(tmp_path):
    tiny_model(tmp_path, "deepseek_v2", first_k_dense_replace=4, num_key_value_heads=4)
    with (
        pytest.raises(NotImplementedError, match="multi-head latent attention"),
        engine(tmp_path, skip_tokenizer_init=True, max_num_batched_tokens=256),
    ):
        pass


def test_a_model_whose_image_tokens_see_each_other_can_still_serve_text(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text = {**sizes, "vocab_size": 128, "head_dim": 16, "initializer_range": 0.15}
    vision = {**sizes, "num_attention_heads": 2, "image_size": 32}
    ids = {"boi_token_index": 0, "eoi_token_index": 1, "image_token_index": 2}
    model = tiny_model(tmp_path, "gemma3", text_config=text, vision_config=vision, **ids)
    with engine(tmp_path, tokenizer=SMOL, language_model_only=True) as llm:
        assert largest_error(llm, model) < 1e-3
