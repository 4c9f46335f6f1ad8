"""Builds vLLM's attention layers as a model does, but with no engine."""

import contextlib

from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.torch_utils import set_default_torch_dtype

from engines import SETTINGS, SMOL

HEADS, KV_HEADS, PAGE = 4, 2, SETTINGS["block_size"]


@contextlib.contextmanager
def model_context(**settings):
    """Loads the plugins, and sets what vLLM sets while it builds a model. Yields the config."""
    config = EngineArgs(SMOL, **{**SETTINGS, **settings}).create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield config


def make_layer(layer_class, config, index=0, head_size=32, **settings):
    return layer_class(
        HEADS,
        head_size,
        0.3,
        num_kv_heads=KV_HEADS,
        cache_config=config.cache_config,
        prefix=f"layers.{index}.attn",
        **settings,
    )
