"""transformers' mask functions as bands, so that no dense mask is built."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils as stock

from splitcore._mask import Mask

MaskFunction = Callable[..., Any]

_AND = stock.and_masks().__code__
_WINDOW = stock.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = stock.sliding_window_bidirectional_overlay(1).__code__


class LazyMask(torch.Tensor):
    """Looks like eager's additive mask, and turns into it if a model does its own arithmetic."""

    structure: Mask
    dense: torch.Tensor | None
    make_dense: Callable[[], torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)

    def materialize(self) -> torch.Tensor:
        if self.dense is None:
            self.dense = self.make_dense()
        return self.dense


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskFunction = stock.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> torch.Tensor:
    # A static cache goes on to change its offset in place.
    place = batch_size, q_length, kv_length, int(q_offset), int(kv_offset)
    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    stock_arguments = *place, mask_function, attention_mask

    band = _band_of(mask_function)
    if band is None:
        structure = Mask(keep=stock.sdpa_mask(*stock_arguments, **options))
    else:
        keep = _padding(attention_mask, kv_length, int(kv_offset))
        offset = int(q_offset) - int(kv_offset)
        structure = Mask(band.get("left"), band.get("right"), "top_left", offset, keep=keep)

    mask: LazyMask = torch.Tensor._make_wrapper_subclass(
        LazyMask, (batch_size, 1, q_length, kv_length), dtype=dtype, device=options.get("device")
    )
    mask.structure, mask.dense = structure, None
    mask.make_dense = partial(stock.eager_mask, *stock_arguments, dtype=dtype, **options)
    return mask


def _band_of(function: MaskFunction) -> dict[str, int] | None:
    """The bounded sides of a stock band, and None for any other pattern."""
    if function is stock.causal_mask_function:
        return {"right": 0}
    if function is stock.bidirectional_mask_function:
        return {}
    code = getattr(function, "__code__", None)
    if code not in (_AND, _WINDOW, _TWO_SIDED_WINDOW):
        return None
    captured = inspect.getclosurevars(function).nonlocals
    if code is _WINDOW:
        return {"left": captured["sliding_window"] - 1}
    if code is _TWO_SIDED_WINDOW:
        return dict.fromkeys(("left", "right"), captured["sliding_window"])
    sides: dict[str, int] = {}
    for part in map(_band_of, captured["mask_functions"]):
        if part is None:
            return None
        sides.update({side: min(size, sides.get(side, size)) for side, size in part.items()})
    return sides


def _padding(used: torch.Tensor | None, kv_length: int, kv_offset: int) -> torch.Tensor | None:
    """[batch, 1, 1, keys], or None if no key is padding."""
    used = stock.prepare_padding_mask(used, kv_length, kv_offset)
    if used is None:
        return None
    keep = used[:, None, None, kv_offset : kv_offset + kv_length].bool()
    return None if keep.all() else keep
