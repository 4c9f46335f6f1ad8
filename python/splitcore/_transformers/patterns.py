"""Recognises the patterns that transformers' mask functions describe.

A mask function says whether one query sees one key. The stock ones are closures, so they are
recognised by their code objects, and their sizes are read from the variables that they capture.
"""

import inspect
from collections.abc import Callable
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


def documents_of(function: MaskFunction, batch: int, tokens: int) -> tuple[Band, list[int]] | None:
    """Recognises a band within each of several documents that are packed end to end.

    Returns the band and the documents' lengths, in order through the whole batch. Returns None for
    any other pattern, and if the band hides a query's own key.
    """
    parts = _captured(function, _AND).get("mask_functions", ())
    if len(parts) != 2 or not (packed := _captured(parts[1], _SAME_DOCUMENT)):
        return None
    by_position = _captured(parts[0], _BY_POSITION)
    band = band_of(by_position.get("mask_function", parts[0]))
    ids: Tensor = packed["packed_sequence_mask"]
    if band is None or min(band.values(), default=0) < 0 or ids.shape != (batch, tokens):
        return None
    # Each document must be one run of tokens, with consecutive positions.
    steps = ids.long().diff()
    if (steps < 0).any():
        return None
    if by_position and ((steps == 0) & (by_position["position_ids"].diff() != 1)).any():
        return None
    return band, [n for row in ids for n in row.unique_consecutive(return_counts=True)[1].tolist()]


def _captured(function: MaskFunction, code: object) -> dict[str, Any]:
    """The variables that a closure with this code has captured. Empty for any other function."""
    if getattr(function, "__code__", None) is not code:
        return {}
    return dict(inspect.getclosurevars(function).nonlocals)
