"""Refuses, while the model loads, the settings that the plugin cannot honour.

vLLM's CPU platform does not ask a back end what it supports, so nothing else would.
"""

from typing import NoReturn

from vllm import envs
from vllm.config import VllmConfig


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"splitcore's vLLM plugin does not support {what}. Unset SPLITCORE_VLLM to run without it"
    )


def check_engine(config: VllmConfig) -> None:
    model, parallel = config.model_config, config.parallel_config
    if config.kv_transfer_config is not None and config.kv_transfer_config.is_kv_transfer_instance:
        # A connector would take our pages for those of vLLM's back end, whose order differs.
        refuse("KV connectors or KV offloading")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        refuse("context parallelism")
    if model.is_mm_prefix_lm:
        refuse("a model whose image tokens see each other, except with --language-model-only")
    if model.rswa_window is not None:
        refuse("reference sliding window attention (rswa_window)")
    if envs.VLLM_BATCH_INVARIANT:
        # vLLM also promises the same bits wherever a prompt is cut into chunks, which we do not.
        refuse("VLLM_BATCH_INVARIANT")
