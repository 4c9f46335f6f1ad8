"""One step of the engine: its requests' lengths and pages, and the plans that its layers share."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata

from splitcore._mask import Mask
from splitcore._plan import Plan, plan
from splitcore._quantized import Format


class Requests(NamedTuple):
    """What a plan needs to know of a step's requests. Each field is the bytes of an int64 array.

    Bytes can be a dictionary's key. They are also a copy, and vLLM reuses its own buffers.
    """

    q_lens: bytes
    kv_lens: bytes
    causal: bytes  # 1 or 0 for each request.


class LayerKind(NamedTuple):
    """What a plan needs to know of a layer."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    dtype: torch.dtype
    kv_format: Format | None
    window: int | None
    is_encoder: bool  # Then the keys are the step's own tokens, and no query is causal.


@dataclass
class Step:
    """The "attention metadata" that vLLM hands to each layer of a group."""

    requests: Requests
    tokens: int  # The number of queries, without any padding after them.
    page_table: torch.Tensor
    slot_mapping: torch.Tensor  # vLLM's cross attention sets and reads it under this name.


class StepBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # A layer's back end is not told the values' head dimension, so its limit is checked here.
        if (v_dim := getattr(kv_cache_spec, "head_size_v", None)) is not None:
            plan(q_lens=[1], kv_lens=[1], q_heads=1, kv_heads=1, head_dim=1, v_dim=v_dim)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:
        batch = common_attn_metadata
        count = batch.num_reqs
        q_lens = np.diff(batch.query_start_loc.numpy()[: count + 1])
        kv_lens = batch.seq_lens.numpy()[:count]
        # Diffusion language models say for each request whether it is causal.
        per_request = isinstance(batch.causal, torch.Tensor)
        causal = batch.causal.numpy()[:count] if per_request else np.full(count, batch.causal)
        requests = Requests(*(x.astype(np.int64).tobytes() for x in (q_lens, kv_lens, causal)))
        return Step(
            requests, int(q_lens.sum()), batch.block_table_tensor[:count], batch.slot_mapping
        )


# Plans are found by value, because vLLM may divide the layers of one kind between several groups,
# each with a `Step` of its own. The size allows for the kinds of a model and of its draft model.
@lru_cache(maxsize=16)
def plan_for(requests: Requests, kind: LayerKind) -> Plan:
    q_lens, kv_lens, causal = (np.frombuffer(field, np.int64) for field in requests)
    if kind.is_encoder:
        kv_lens, causal = q_lens, np.zeros_like(causal)
    # A query that is not causal has the same window on both sides.
    reach = None if kind.window is None else kind.window - 1
    right: Any = 0 if causal.all() else reach
    if causal.any() and not causal.all():
        right = np.where(causal, 0, kv_lens if reach is None else reach)
    return plan(
        q_lens=q_lens,
        kv_lens=kv_lens,
        q_heads=kind.q_heads,
        kv_heads=kind.kv_heads,
        head_dim=kind.head_dim,
        v_dim=kind.v_dim,
        dtype=kind.dtype,
        kv_format=kind.kv_format,
        mask=Mask(left=reach, right=right),
    )
