"""Lets attention skip a mask, or a copy of a cache, that a graph builds only for the model's sake.

A model expects tensors, and may read or edit them. So the graph builds them, and records what each
was made from: its origin. If a tensor reaches attention unchanged, the operator gets the origin in
its place. Usually nothing else uses the tensor, and the compiler then leaves it out.

This is the traced counterpart of lazy.py. It runs below Dynamo, where an edit shows in a tensor's
version.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from splitcore._transformers.graphs.marks import allow_in_graph
from splitcore._transformers.pattern import Pattern

# For each tensor, its origin, and the versions that it and its source had then.
_origins = WeakTensorKeyDictionary()


def note_origin(tensor: Tensor, origin: Any, source: Tensor | None = None) -> Tensor:
    """Records `origin`, which holds until `tensor` or `source` is edited. Returns `tensor`."""
    # A tensor that was made in inference mode has no version, so an edit would go unnoticed.
    if not tensor.is_inference():
        _origins[tensor] = origin, source, _versions(tensor, source)
    return tensor


def origin_of(tensor: Tensor | None) -> Any:
    """Returns what `note_origin` recorded for a tensor, or None if that no longer holds."""
    if tensor is None or tensor not in _origins:
        return None
    origin, source, versions = _origins[tensor]
    return origin if versions == _versions(tensor, source) else None


def origin_if_edited(tensor: Tensor) -> Any:
    """Returns the origin of a tensor that was edited while its source was not, or else None."""
    origin, source, versions = _origins.get(tensor, (None, None, None))
    if origin is None:
        return None
    now = _versions(tensor, source)
    return origin if now[0] != versions[0] and now[1] == versions[1] else None


def _versions(tensor: Tensor, source: Tensor | None) -> tuple[int, int]:
    return tensor._version, 0 if source is None else source._version


@allow_in_graph
def mask_in_graph(batch: int, queries: int, keys: int, dtype: torch.dtype, *fields: Any) -> Tensor:
    """Builds eager's mask on the CPU from the fields of a `Pattern`, which becomes its origin."""
    pattern = Pattern(*fields)
    with torch.inference_mode(False):
        mask = pattern.additive((batch, 1, queries, keys), dtype, torch.device("cpu"))
    return note_origin(mask, pattern)
