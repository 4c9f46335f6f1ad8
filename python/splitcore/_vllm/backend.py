"""The back end as vLLM sees it: which classes it has, and which caches it accepts."""

from typing import Any, NoReturn

from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

from splitcore._vllm.layer import SplitcoreImpl
from splitcore._vllm.pools import FP8_FORMATS
from splitcore._vllm.refusals import refuse
from splitcore._vllm.step import StepBuilder


class SplitcoreBackend(CPUAttentionBackend):
    """It keeps the name CPU_ATTN, because the CPU platform never selects any other."""

    @staticmethod
    def get_impl_cls() -> type[SplitcoreImpl]:
        return SplitcoreImpl

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Any size works, but vLLM would then be free to choose tiny pages, which are slow.
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # An empty list stands for any size.

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype in (None, "auto", "float16", "bfloat16", *FP8_FORMATS)


class RefusedMlaBackend(AttentionBackend):
    """Takes the place of vLLM's MLA back ends, which would otherwise run without splitcore."""

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_name() -> NoReturn:
        refuse("multi-head latent attention (MLA)")

    get_impl_cls = get_builder_cls = get_name


def install() -> None:
    if not current_platform.is_cpu():
        refuse(f"vLLM's {current_platform.device_type or 'unspecified'} platform, only its CPU one")
    register_backend(AttentionBackendEnum.CPU_ATTN)(SplitcoreBackend)
    register_backend(AttentionBackendEnum.CPU_MLA)(RefusedMlaBackend)
    register_backend(AttentionBackendEnum.AMX_MLA)(RefusedMlaBackend)
