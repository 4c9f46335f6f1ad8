"""Lets `generate_batch` run on our attention, which reads transformers' pool of pages in place.

`generate_batch` cannot be extended through a registry. `switch_to_cb_friendly_attn` admits only the
stock attention implementations, and `PagedAttentionCache.update` gathers every key at every step.
So `install` wraps both methods. For a model that is not on "splitcore", the wrappers call the
originals.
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
from splitcore._transformers.lazy import defer
from splitcore._transformers.variants import variants

# The name under which a `Step` is kept, both on its allocator and among a call's keywords.
_STEP = "splitcore_step"


class Step:
    """The lengths, mask and page table of the sequences in one step of `generate_batch`.

    transformers has one allocator for each type of layer, and one `Step` serves all the layers of
    an allocator. If `reads_pool` is false, the stock `update` supplies the keys and values, and
    there is no page table.
    """

    def __init__(self, allocator: Any, options: dict[str, Any]) -> None:
        self.read_index = options["read_index"][allocator.index]
        self.write_index = options["write_index"][allocator.index]
        self.q_lens = options["cu_seq_lens_q"].diff().tolist()
        self.kv_lens = options["cu_seq_lens_k"][allocator.layer_type].diff().tolist()
        window = getattr(allocator, "sliding_window", None)
        self._mask = Mask.window(None if window is None else window - 1)

        # A window layer stores its tokens in a ring. If a sequence has more keys in this step than
        # the ring holds, writing the new ones would overwrite keys that its earlier queries still
        # see.
        overwrites = window is not None and max(self.kv_lens) > window
        # MLA caches latents, which the model must expand to keys and values before attention.
        is_latent = allocator.rows_per_token == 1
        # `read_index` is empty when no sequence has cached tokens.
        self.reads_pool = len(self.read_index) > 0 and not overwrites and not is_latent
        if not self.reads_pool:
            return
        self._slots = self.read_index[: sum(self.kv_lens)]
        self._page_size = allocator.tokens_per_page
        if window is not None:
            # A window layer's `read_index` has a sentinel in place of each new token's slot.
            is_new = self._slots == allocator.sentinel_index
            self._slots = self._slots.masked_scatter(is_new, self.write_index)
            self._page_size = 1  # A ring's oldest key may lie in the middle of a page.
        first_slots = [slots[:: self._page_size] for slots in self._slots.split(self.kv_lens)]
        self._page_table = pad_sequence(first_slots, batch_first=True) // self._page_size

    def read(self, pool: torch.Tensor) -> torch.Tensor:
        """Returns the tokens of all sequences as a lazy [1, heads, keys, width] tensor.

        `pool` is [slots, heads, width]. The result's compact form is that pool, viewed as pages.
        """
        _, heads, width = pool.shape
        return defer(
            lambda: pool[self._slots].transpose(0, 1)[None],
            pool.view(-1, self._page_size, heads, width),
            (1, heads, len(self._slots), width),
            pool.dtype,
            pool.device,
        )

    def keywords(self, paged: bool) -> dict[str, Any]:
        """Returns the keywords of `attention`, for k and v as pages or else laid end to end."""
        return {
            "layout": "thd",
            "mask": self._mask,
            "q_lens": self.q_lens,
            "kv_lens": self.kv_lens,
            "page_table": self._page_table if paged else None,
        }

    def keep(self, queries: int, keys: int) -> torch.Tensor:
        """Builds the step's boolean [1, 1, queries, keys] mask, for a call that goes to eager."""
        device, left = self.read_index.device, self._mask.left
        bands = []
        for q_len, kv_len in zip(self.q_lens, self.kv_lens, strict=True):
            band = torch.ones(q_len, kv_len, dtype=torch.bool, device=device).tril(kv_len - q_len)
            bands.append(band.triu(kv_len - q_len - left) if isinstance(left, int) else band)
        keep: torch.Tensor = torch.block_diag(*bands)
        return pad(keep, (0, keys - keep.shape[1], 0, queries - keep.shape[0]))[None, None]


def step_of(mask: torch.Tensor | None, options: dict[str, Any]) -> Step:
    """Returns the `Step` that our `update` left in `options`, or refuses an unsupported model."""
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
        if model.config.get_text_config()._attn_implementation not in variants:
            choose_attention(self, model, *args, **kwargs)

    def update(
        self: Any,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        kwargs: dict[str, Any],  # The model passes these on to its attention function.
    ) -> Any:
        if self.config._attn_implementation in variants:
            allocator = self.layer_to_allocator[layer_idx]
            step = kwargs[_STEP] = _current_step(allocator, kwargs)
            # Autograd cannot follow a read of the pool in place, but can follow the stock gather.
            if step.reads_pool and not torch.is_grad_enabled():
                return _write(allocator, step, layer_idx, key_states, value_states)
        return write_and_gather(self, key_states, value_states, layer_idx, kwargs)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_our_attention  # type: ignore[method-assign]
    PagedAttentionCache.update = torch.compiler.disable(update)  # type: ignore[method-assign]


def _current_step(allocator: Any, options: dict[str, Any]) -> Step:
    """Returns the allocator's `Step`, which is built once and reused by each of its layers.

    transformers makes new index tensors for each step, so a new `read_index` shows that a new step
    has begun.
    """
    step: Step | None = getattr(allocator, _STEP, None)
    if step is None or step.read_index is not options["read_index"][allocator.index]:
        step = Step(allocator, options)
        setattr(allocator, _STEP, step)
    return step


def _write(
    allocator: Any, step: Step, layer: int, keys: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Writes a layer's new tokens to the pool, and returns all its keys and values, both lazy."""
    k_pool, v_pool = allocator._kv_token_views[layer]
    k_pool.index_copy_(0, step.write_index, keys[0].transpose(0, 1))
    v_pool.index_copy_(0, step.write_index, values[0].transpose(0, 1))
    # Both views run to the end of one allocation, and the values start a page after the keys. Trim
    # the keys' view, so that both have the same number of pages.
    return step.read(k_pool[: len(v_pool)]), step.read(v_pool)
