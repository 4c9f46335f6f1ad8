"""Recognises the patterns that transformers' mask functions describe.

A mask function says whether one query sees one key. The stock ones are closures, so they are
recognised by their code objects, and their sizes are read from the variables that they capture.
"""

from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as stock

MaskFunction = Callable[..., Any]
# How many keys a query sees on its "left" and its "right". A side that is unbounded is omitted.
Band = dict[str, int]

_AND = stock.and_masks().__code__
_WINDOW = stock.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = stock.sliding_window_bidirectional_overlay(1).__code__
_SAME_DOCUMENT = stock.packed_sequence_mask_function(torch.empty(0)).__code__
# Applies another mask function to `position_ids`, in place of the tokens' indices.
_BY_POSITION = stock.remap_positions_for_packed_sequence(
    stock.causal_mask_function, torch.empty(0)
).__code__


def band_of(function: MaskFunction) -> Band | None:
    """Returns the band that a mask function describes, or None for any other pattern."""
    if function is stock.causal_mask_function:
        return {"right": 0}
    if function is stock.bidirectional_mask_function:
        return {}
    if window := _captured(function, _WINDOW):
        return {"left": window["sliding_window"] - 1}
    if window := _captured(function, _TWO_SIDED_WINDOW):
        return dict.fromkeys(("left", "right"), window["sliding_window"])
    if not (both := _captured(function, _AND)):
        return None
    sides: Band = {}
    for part in map(band_of, both["mask_functions"]):
        if part is None:
            return None
        sides.update({side: min(size, sides.get(side, size)) for side, size in part.items()})
    return sides


def documents_of(function: MaskFunction) -> tuple[Band, Tensor, Tensor | None] | None:
    """Recognises a band within each of several documents that share a row of the batch.

    Returns the band, each token's document, and the positions to which the band applies, which are
    None if they are the tokens' indices. Returns None for any other pattern.
    """
    parts = _captured(function, _AND).get("mask_functions", ())
    if len(parts) != 2 or not (packed := _captured(parts[1], _SAME_DOCUMENT)):
        return None
    by_position = _captured(parts[0], _BY_POSITION)
    band = band_of(by_position.get("mask_function", parts[0]))
    if band is None:
        return None
    return band, packed["packed_sequence_mask"], by_position.get("position_ids")


def _captured(function: MaskFunction, code: CodeType) -> dict[str, Any]:
    """The variables that a closure with this code has captured. Empty for any other function."""
    if getattr(function, "__code__", None) is not code:
        return {}
    # `inspect.getclosurevars` does the same, but Dynamo cannot trace it.
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
