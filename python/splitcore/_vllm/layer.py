"""One layer's attention and cache writes. vLLM calls both from operators that it never traces."""

from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from splitcore._call import Operand
from splitcore._native import __version__
from splitcore._plan import plan
from splitcore._vllm.pools import Pools
from splitcore._vllm.refusals import check_engine, refuse
from splitcore._vllm.step import LayerKind, Step, plan_for
from splitcore._write_kv import write_tokens

# vLLM shows only the loggers whose names begin with its own.
_logger = init_logger("vllm.splitcore")


class SplitcoreImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        check_engine(get_current_vllm_config())
        # A trial plan raises now, and not at the first request, if the sizes are beyond our limits.
        plan(q_lens=[1], kv_lens=[1], q_heads=num_heads, kv_heads=num_kv_heads, head_dim=head_size)
        _logger.info_once("Attention runs on splitcore %s.", __version__)

        # vLLM reads these five attributes.
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        # Some models say "no window" with -1, and "no cap" with 0.
        self.window = sliding_window if sliding_window and sliding_window > 0 else None
        self.softcap = logits_soft_cap or None
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.sinks = sinks  # A parameter, whose values are loaded later.
        # The key is weak, so that the cache is freed when vLLM lets go of it.
        self._pools = WeakTensorKeyDictionary()

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if self.is_encoder:
            return
        pools = self._pools_of(layer, kv_cache)
        key, value = _first(key, slot_mapping.shape[0]), _first(value, slot_mapping.shape[0])
        # Slots may repeat, because vLLM points requests that are only padding at one unused page.
        write_tokens(
            pools.k,
            pools.v,
            key,
            value,
            starts=None,
            lens=None,
            page_table=None,
            layout="thd",
            last_write_wins=True,
            slots=_first(slot_mapping, key.shape[0]),
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            refuse("a quantised output")
        step = attn_metadata
        if step is None:  # vLLM is warming up, and has no cache yet.
            return output.zero_()

        k: Operand
        v: Operand
        if self.is_encoder:
            k, v = _first(key, step.tokens), _first(value, step.tokens)
            kv_format, page_table = None, None
        else:
            pools = self._pools_of(layer, kv_cache)
            k, v, kv_format, page_table = pools.k, pools.v, pools.format, step.page_table
        kind = LayerKind(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            layer.head_size_v,
            query.dtype,
            kv_format,
            self.window,
            self.is_encoder,
        )
        plan_for(step.requests, kind).run(
            _first(query, step.tokens),
            k,
            v,
            layout="thd",
            scale=self.scale,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            sinks=self.sinks,
            page_table=page_table,
            out=_first(output, step.tokens),
        )
        return output

    def _pools_of(self, layer: Any, kv_cache: torch.Tensor) -> Pools:
        """Returns the views of the cache, which are kept because making them is slow."""
        writer = layer
        while (shared := writer.kv_sharing_target_layer_name) is not None:
            writer = get_forward_context().no_compile_layers[shared]
        pools: Pools | None = self._pools.get(kv_cache)
        if pools is None or not pools.has_scales_of(writer):
            pools = self._pools[kv_cache] = Pools(kv_cache, writer)
        return pools


def _first(tensor: torch.Tensor, tokens: int) -> torch.Tensor:
    """Drops the padding after the first `tokens` rows. Usually there is none."""
    return tensor[:tokens] if tensor.shape[0] > tokens else tensor
