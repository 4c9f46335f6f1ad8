"""Lets `generate_batch` run on our attention, which reads its pool of pages in place.

transformers has no registry for this: it admits only its own implementations, by name, and its
cache gathers every key at every step. So `install` wraps those two methods, for our models alone.
"""

from functools import cache, wraps
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
)

from splitcore._mask import Mask
from splitcore._transformers import NAME
from splitcore._transformers.lazy import defer

_STEP = "splitcore_step"


class Step:
    """Where one forward pass finds its sequences, in the layers that share an allocator."""

    def __init__(self, allocator: Any, options: dict[str, Any]) -> None:
        self.read_index = options["read_index"][allocator.index]
        self.write_index = options["write_index"][allocator.index]
        self.q_lens = options["cu_seq_lens_q"].diff().tolist()
        self.kv_lens = options["cu_seq_lens_k"][allocator.layer_type].diff().tolist()
        window = getattr(allocator, "sliding_window", None)
        self._mask = Mask.window(None if window is None else window - 1)

        # A window layer keeps a ring, where new tokens may overwrite keys that others still see.
        overwrites = window is not None and max(self.kv_lens) > window
        is_latent = allocator.rows_per_token == 1  # MLA, whose keys the model has yet to expand.
        self.reads_pool = len(self.read_index) > 0 and not overwrites and not is_latent
        if not self.reads_pool:
            return
        self._slots = self.read_index[: sum(self.kv_lens)]
        self._page_size = allocator.tokens_per_page
        if window is not None:
            is_new = self._slots == allocator.sentinel_index
            self._slots = self._slots.masked_scatter(is_new, self.write_index)
            self._page_size = 1  # A ring's oldest key may lie in the middle of a page.
        first_slots = [slots[:: self._page_size] for slots in self._slots.split(self.kv_lens)]
        self._page_table = pad_sequence(first_slots, batch_first=True) // self._page_size

    def read(self, pool: torch.Tensor) -> torch.Tensor:
        """From [slots, heads, width], the deferred [1, heads, keys, width] of all sequences."""
        _, heads, width = pool.shape
        return defer(
            lambda: pool[self._slots].transpose(0, 1)[None],
            pool.view(-1, self._page_size, heads, width),
            (1, heads, len(self._slots), width),
            pool.dtype,
        )

    def keywords(self, paged: bool) -> dict[str, Any]:
        """For `attention`, over the pool's pages or else over packed keys."""
        return {
            "layout": "thd",
            "mask": self._mask,
            "q_lens": self.q_lens,
            "kv_lens": self.kv_lens,
            "page_table": self._page_table if paged else None,
        }

    def keep(self, queries: int, keys: int) -> torch.Tensor:
        """The boolean [1, 1, queries, keys] mask over the packed tokens, for eager attention."""
        device, left = self.read_index.device, self._mask.left
        bands = []
        for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True):
            band = torch.ones(q_len, kv_len, dtype=torch.bool, device=device).tril(kv_len - q_len)
            bands.append(band.triu(kv_len - q_len - left) if isinstance(left, int) else band)
        keep: torch.Tensor = torch.block_diag(*bands)
        return pad(keep, (0, keys - keep.shape[1], 0, queries - keep.shape[0]))[None, None]


def step_of(mask: torch.Tensor | None, options: dict[str, Any]) -> Step:
    if _STEP not in options or mask is not None or options.get("position_bias") is not None:
        raise ValueError(
            "this model has a mask, position bias or cache of its own, which splitcore cannot "
            "honour in generate_batch; use generate"
        )
    step: Step = options[_STEP]
    return step


@cache
def install() -> None:
    choose_attention = ContinuousBatchingManager.switch_to_cb_friendly_attn
    write_and_gather = PagedAttentionCache.update

    @wraps(choose_attention)
    def keep_our_attention(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config.get_text_config()._attn_implementation != NAME:
            choose_attention(self, model, *args, **kwargs)

    def update(
        self: Any,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        kwargs: dict[str, Any],  # The model hands these on to its attention function.
    ) -> Any:
        if self.config._attn_implementation == NAME:
            allocator = self.layer_to_allocator[layer_idx]
            step = kwargs[_STEP] = _current_step(allocator, kwargs)
            if step.reads_pool:
                return _write(allocator, step, layer_idx, key_states, value_states)
        return write_and_gather(self, key_states, value_states, layer_idx, kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_our_attention  # type: ignore[method-assign]
    PagedAttentionCache.update = torch.compiler.disable(update)  # type: ignore[method-assign]


def _current_step(allocator: Any, options: dict[str, Any]) -> Step:
    """Each forward pass brings new index tensors, which all its layers share."""
    step: Step | None = getattr(allocator, _STEP, None)
    if step is None or step.read_index is not options["read_index"][allocator.index]:
        step = Step(allocator, options)
        setattr(allocator, _STEP, step)
    return step


def _write(
    allocator: Any, step: Step, layer: int, keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    k_pool, v_pool = allocator._kv_token_views[layer]
    k_pool.index_copy_(0, step.write_index, keys[0].transpose(0, 1))
    v_pool.index_copy_(0, step.write_index, values[0].transpose(0, 1))
    # Both run to the end of one allocation, in which the values start a page later.
    return step.read(k_pool[: len(v_pool)]), step.read(v_pool)
