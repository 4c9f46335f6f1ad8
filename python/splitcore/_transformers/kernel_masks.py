"""Translates a model's mask to the kernel's bands and lengths, so that most need no dense tensor.

A band lets each query see the keys from `left` before its position to `right` after it, as in
`splitcore.Mask`. An empty row is a query that sees no key.
"""

from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._mask import Mask
from splitcore._transformers.lazy import compact_form, defer, dense_form
from splitcore._transformers.lazy_mask import LazyMask, compact_form_in_training
from splitcore._transformers.mask_functions import Band
from splitcore._transformers.pattern import Geometry, Pattern, additive_form


class KernelMask(NamedTuple):
    """A mask as keywords of `attention`, with the rows that it leaves empty."""

    keywords: dict[str, Any]
    # Booleans that broadcast to [batch, heads, queries] and mark the queries that see no key.
    # None if there is no such query.
    empty_rows: Tensor | None = None
    # The same mask in the form that a compiled graph takes, if `kernel_mask_of` made it.
    pattern: Pattern | None = None
    # What the mask comes to, if that is no more than a flag. In "causal", the last query stands at
    # the last key.
    simple_form: Literal["none", "causal"] | None = None


_NO_MASK = KernelMask({})


def kernel_mask_of(pattern: Pattern, device: torch.device) -> KernelMask:
    return _from_pattern(pattern, device)._replace(pattern=pattern)


def lazy_mask(compact: KernelMask, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a `LazyMask`, which stands for eager's mask, given a result of `kernel_mask_of`."""
    assert compact.pattern is not None
    batch, queries, keys, *_ = compact.pattern.geometry.tolist()
    shape = batch, 1, queries, keys
    make_dense = partial(compact.pattern.additive, shape, dtype, device)
    return defer(make_dense, compact, shape, dtype, device, LazyMask)


def read_mask(
    mask: Tensor | None, bias: Tensor | None, shape: tuple[int, ...], trains: bool
) -> KernelMask:
    """Combines the mask and the position bias of one attention call into a `KernelMask`.

    `shape` is [batch, 1, queries, keys] for this call. A lazy mask of any other shape was made for
    other sizes, so its dense form is used. `trains` says that a backward pass may follow.
    """
    if mask is None:
        return _NO_MASK if bias is None else KernelMask({"bias": bias})
    compact: KernelMask | None = compact_form_in_training(mask) if trains else compact_form(mask)
    if compact is None or mask.shape != shape:
        mask = dense_form(mask)
        if mask.dtype is not torch.bool:
            return _from_additive(mask if bias is None else bias + mask)
        compact = _from_keep(mask)
    if bias is None:
        return compact
    # Give the kernel the sum that eager uses in two cases. With packed documents, the kernel would
    # index the bias from each document's start. And if the bias hides keys too, then only the sum
    # shows which rows are empty, and over which keys eager spreads their weight.
    # A bias may also empty a row that the mask does not. Training looks for that too, because a
    # loss can depend on such a row.
    may_matter = trains or compact.empty_rows is not None
    if "layout" in compact.keywords or (may_matter and _hides_keys(bias)):
        mask = additive_form(mask, bias.dtype) if mask.dtype is torch.bool else mask
        return _from_additive(bias + mask)
    return KernelMask({**compact.keywords, "bias": bias}, compact.empty_rows)


def _hides_keys(bias: Tensor) -> bool:
    return bool(bias.numel() and bias.amin() < torch.finfo(bias.dtype).min / 2)


def _from_additive(mask: Tensor) -> KernelMask:
    """Passes an additive mask as the bias, and finds its empty rows if it is float16.

    In the other dtypes, the lowest finite number swamps a score in the kernel as it does in eager,
    so an empty row needs no correction. The lowest float16 is too small to swamp a score, since the
    kernel adds in float32.
    """
    if mask.dtype is not torch.float16 or not mask.numel():
        return KernelMask({"bias": mask})
    return KernelMask({"bias": mask}, _if_any(mask.amax(-1) == torch.finfo(mask.dtype).min))


def _from_keep(keep: Tensor) -> KernelMask:
    return KernelMask({"mask": Mask(keep=keep)}, _if_any(~keep.any(-1)))


def _if_any(rows: Tensor) -> Tensor | None:
    return rows if rows.any() else None


def _from_pattern(pattern: Pattern, device: torch.device) -> KernelMask:
    geometry = Geometry(*pattern.geometry.tolist())
    batch, queries, keys, offset, *_ = geometry
    band, used = geometry.band(), pattern.used
    if pattern.keep is None:
        if pattern.documents is None:
            return _from_band(band, offset, queries, keys, used, device)
        lens = pattern.document_lengths()
        if lens is not None and len(lens) == batch:  # No row has a second document.
            return _from_band(band, offset, queries, keys, used, device)
        # With padding, or a band that hides a query's own key, a document could have empty rows.
        sees_itself = offset == 0 and min(band.values(), default=0) >= 0
        if lens is not None and sees_itself and (used is None or used.all()):
            return _from_documents(band, lens)
    return _from_keep(pattern.visible((batch, 1, queries, keys), device))


def _from_documents(band: Band, lens: list[int]) -> KernelMask:
    """Builds the `KernelMask` for packed documents, each of which becomes a sequence."""
    mask = Mask(band.get("left"), band.get("right"))
    return KernelMask({"layout": "thd", "q_lens": lens, "kv_lens": lens, "mask": mask})


def _from_band(
    band: Band,
    offset: int,
    queries: int,
    keys: int,
    used: Tensor | None,
    device: torch.device,
) -> KernelMask:
    """Builds the `KernelMask` for a band over a batch that may be padded.

    Query i stands at key i + `offset`. `used` is boolean [batch, keys] and false at padding, or
    None if there is no padding. Padding at either end of a sequence becomes `kv_starts` and
    `kv_lens`, which the planner can see. Gaps inside a sequence become a `keep` mask.
    """
    unbounded = abs(offset) + queries + keys
    left, right = band.get("left", unbounded), band.get("right", unbounded)
    keywords: dict[str, Any] = {}
    offsets: int | list[int] = offset
    if used is None or used.all():
        starts, lens, gaps = [0], [keys], None
    else:
        starts, lens, gaps = _unpadded_ranges(used)
        offsets = [offset - start for start in starts]
        keywords.update(kv_starts=starts, kv_lens=lens)
    # In most decode steps the band hides nothing, and a call without a mask is quicker.
    if gaps is not None or offset + right < keys - 1 or offset + queries - 1 > left:
        keywords["mask"] = Mask(band.get("left"), band.get("right"), "top_left", offsets, keep=gaps)

    # Without gaps, every query sees a key if the first and the last do. Testing those two saves the
    # search for empty rows below.
    has_no_empty_row = gaps is None and all(
        length > 0 and offset + right >= start and offset + queries - left <= start + length
        for start, length in zip(starts, lens, strict=True)
    )
    if has_no_empty_row and left + right >= 0:
        if not keywords:
            return KernelMask(keywords, simple_form="none")
        is_causal = len(keywords) == 1 and right == 0 and offset + queries == keys <= left + 1
        return KernelMask(keywords, simple_form="causal" if is_causal else None)
    if used is None:
        used = torch.ones(1, keys, dtype=torch.bool, device=device)
    # A row is empty if the running count of used keys does not rise across its band.
    positions = torch.arange(offset, offset + queries, device=device)
    used_before = pad(used.cumsum(1), (1, 0))
    first, end = (positions - left).clamp(0, keys), (positions + right + 1).clamp(0, keys)
    return KernelMask(keywords, _if_any((used_before[:, end] <= used_before[:, first])[:, None]))


def _unpadded_ranges(used: Tensor) -> tuple[list[int], list[int], Tensor | None]:
    """Returns (starts, lens, gaps), where each sequence runs from its first used key to its last.

    `gaps` is a `keep` mask if any sequence has unused keys inside that range, and otherwise None.
    """
    seen = used.cumsum(1)
    counts = seen[:, -1]
    starts = (seen == 0).sum(1)
    lens = torch.where(counts > 0, (seen < counts[:, None]).sum(1) + 1 - starts, 0)
    gaps = None if torch.equal(lens, counts) else used[:, None, None]
    return starts.tolist(), lens.tolist(), gaps
