"""Views a layer's cache, which vLLM allocates, as splitcore's pools of pages."""

from typing import Any

import torch

from splitcore._call import Operand
from splitcore._quantized import Format, Quantized

# splitcore's format for each of vLLM's 8-bit cache dtypes.
FP8_FORMATS: dict[str, Format] = {"fp8": "fp8_e4m3", "fp8_e4m3": "fp8_e4m3", "fp8_e5m2": "fp8_e5m2"}


class Pools:
    """The keys and the values in `cache`, each as a [pages, slots, kv_heads, width] view.

    vLLM's cache is [pages, kv_heads, slots, k's width + v's width], and leaves the order inside a
    page to the back end. We put each head's keys before its values, so that both are contiguous.
    `writer` is the attention layer that fills the cache, and so the one whose scales apply.
    """

    def __init__(self, cache: torch.Tensor, writer: Any) -> None:
        self._scales = writer._k_scale, writer._v_scale
        self.format = FP8_FORMATS.get(writer.kv_cache_dtype)
        cache = cache.detach()  # A view would keep vLLM's own tensor alive, as its base.
        pages, heads, slots, width = cache.shape
        parts = cache.view(pages, heads, slots * width).tensor_split([slots * writer.head_size], 2)
        k, v = (part.unflatten(2, (slots, -1)).transpose(1, 2) for part in parts)
        self.k, self.v = self._operand(k, writer._k_scale), self._operand(v, writer._v_scale)

    def _operand(self, pool: torch.Tensor, scale: torch.Tensor) -> Operand:
        if self.format is None:
            return pool
        # There is one scale, or one for each KV head.
        return Quantized(pool, scale.view(-1, 1), format=self.format)

    def has_scales_of(self, writer: Any) -> bool:
        """Whether the views still hold. vLLM replaces the scales when it loads new weights."""
        k_scale, v_scale = self._scales
        return k_scale is writer._k_scale and v_scale is writer._v_scale
