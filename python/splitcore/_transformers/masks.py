"""transformers' mask functions as bands and lengths, so that no dense mask is built."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils as stock

from splitcore._mask import Mask
from splitcore._torch.context import unfit_context
from splitcore._transformers.lazy import compact_form, defer, dense_form

MaskFunction = Callable[..., Any]

_AND = stock.and_masks().__code__
_WINDOW = stock.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = stock.sliding_window_bidirectional_overlay(1).__code__


class KernelMask(NamedTuple):
    """A mask in the terms of `attention`."""

    keywords: dict[str, Any]
    # Booleans that broadcast to [batch, heads, queries] and mark the queries that see no key.
    # None if there is no such query.
    empty_rows: Tensor | None = None


_NO_MASK = KernelMask({})


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: Any = 0,
    mask_function: MaskFunction = stock.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> Tensor | None:
    """Eager's additive mask, deferred, or None where eager has none.

    Its compact form is a `KernelMask`.
    """
    sizes = batch_size, q_length, kv_length
    device = torch.device(options.get("device", "cpu"))
    # A trace would keep the lengths of this batch as constants, and a meta tensor has no values.
    if unfit_context() or device.type == "meta":
        if attention_mask is not None:
            options.update(allow_is_bidirectional_skip=False)  # It depends on the mask's values.
        return stock.eager_mask(
            *sizes, q_offset, kv_offset, mask_function, attention_mask, dtype, **options
        )

    q_offset, kv_offset = int(q_offset), int(kv_offset)  # A static cache changes them in place.
    arguments = *sizes, q_offset, kv_offset, mask_function, attention_mask
    used = stock.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    may_skip = options.get("allow_is_bidirectional_skip")
    if may_skip and stock._ignore_bidirectional_mask_sdpa(
        used, kv_length, options.get("local_size")
    ):
        return None
    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)

    # The dense form is made inside a PyTorch operator, where `vmap` does not work. A band does not
    # need it, and any other pattern is evaluated here.
    band = _band_of(mask_function)
    if band is None:
        keep = stock.sdpa_mask(*arguments, **options)
        assert keep is not None
        compact = _from_keep(keep)
        make_dense = partial(additive_form, keep, dtype)
    else:
        if used is not None:
            used = used[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
        compact = _from_band(band, q_offset - kv_offset, q_length, kv_length, used, device)
        options.update(use_vmap=False)
        make_dense = partial(stock.eager_mask, *arguments, dtype=dtype, **options)
    return defer(make_dense, compact, (batch_size, 1, q_length, kv_length), dtype, device)


def additive_form(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask as eager attention takes it: 0, or the lowest finite number where hidden."""
    return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def read_mask(mask: Tensor | None, bias: Tensor | None, shape: tuple[int, ...]) -> KernelMask:
    """The mask and the position bias of one attention call.

    `shape` is that of a mask made for this call: [batch, 1, queries, keys].
    """
    if mask is None:
        return _NO_MASK if bias is None else KernelMask({"bias": bias})
    compact: KernelMask | None = compact_form(mask)
    if compact is None or mask.shape != shape:
        mask = dense_form(mask)
        if mask.dtype is not torch.bool:
            return _from_additive(mask if bias is None else bias + mask)
        compact = _from_keep(mask)
    if bias is None:
        return compact
    if compact.empty_rows is not None and _hides_keys(bias):
        # An empty row then weighs only some of the keys, which takes the sum to work out.
        mask = additive_form(mask, bias.dtype) if mask.dtype is torch.bool else mask
        return _from_additive(bias + mask)
    return KernelMask({**compact.keywords, "bias": bias}, compact.empty_rows)


def _hides_keys(bias: Tensor) -> bool:
    return bool(bias.amin() < torch.finfo(bias.dtype).min / 2)


def _from_additive(mask: Tensor) -> KernelMask:
    """The kernel adds in float32, where the lowest float16 number does not swamp a score."""
    if mask.dtype is not torch.float16 or not mask.numel():
        return KernelMask({"bias": mask})
    return KernelMask({"bias": mask}, _if_any(mask.amax(-1) == torch.finfo(mask.dtype).min))


def _from_keep(keep: Tensor) -> KernelMask:
    return KernelMask({"mask": Mask(keep=keep)}, _if_any(~keep.any(-1)))


def _if_any(rows: Tensor) -> Tensor | None:
    return rows if rows.any() else None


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


def _from_band(
    band: dict[str, int],
    offset: int,
    queries: int,
    keys: int,
    used: Tensor | None,
    device: torch.device,
) -> KernelMask:
    """Query i stands at key i + `offset`, and `used` is [batch, keys].

    Padding at either end becomes lengths, which the planner sees.
    """
    unbounded = abs(offset) + queries + keys
    left, right = band.get("left", unbounded), band.get("right", unbounded)
    keywords: dict[str, Any] = {}
    offsets: int | list[int] = offset
    if used is None or used.all():
        starts, lens, gaps = [0], [keys], None
    else:
        starts, lens, gaps = _spans_of(used)
        offsets = [offset - start for start in starts]
        keywords.update(kv_starts=starts, kv_lens=lens)
    # In most decoding steps the band hides nothing, and a call without a mask is quicker.
    if gaps is not None or offset + right < keys - 1 or offset + queries - 1 > left:
        keywords["mask"] = Mask(band.get("left"), band.get("right"), "top_left", offsets, keep=gaps)

    # Without gaps, every query sees a key if the first and the last do. That saves building rows.
    has_no_empty_row = gaps is None and all(
        length > 0 and offset + right >= start and offset + queries - left <= start + length
        for start, length in zip(starts, lens, strict=True)
    )
    if has_no_empty_row and left + right >= 0:
        return KernelMask(keywords)
    if used is None:
        used = torch.ones(1, keys, dtype=torch.bool, device=device)
    positions = torch.arange(offset, offset + queries, device=device)
    used_before = pad(used.cumsum(1), (1, 0))
    first, end = (positions - left).clamp(0, keys), (positions + right + 1).clamp(0, keys)
    return KernelMask(keywords, _if_any((used_before[:, end] <= used_before[:, first])[:, None]))


def _spans_of(used: Tensor) -> tuple[list[int], list[int], Tensor | None]:
    """Each sequence's first used key, its length up to the last, and a `keep` if any has gaps."""
    seen = used.cumsum(1)
    counts = seen[:, -1]
    starts = (seen == 0).sum(1)
    lens = torch.where(counts > 0, (seen < counts[:, None]).sum(1) + 1 - starts, 0)
    gaps = None if torch.equal(lens, counts) else used[:, None, None]
    return starts.tolist(), lens.tolist(), gaps
