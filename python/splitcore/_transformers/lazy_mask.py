"""The lazy tensor that stands for a model's mask, and how training finds its compact form again.

Activation checkpointing runs a layer twice, and both runs must use the same form of the mask.
Otherwise they would save different tensors, and dropout would drop different weights. But between
the runs, a later layer may read the mask, or checkpointing may detach it or offload a copy of it.
So in training, a mask or its copy keeps the compact form for as long as its elements are unchanged.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from splitcore._transformers.lazy import LazyTensor, dense_form

_aten = torch.ops.aten
# The operators that copy or alias a tensor, and the position of that tensor among their arguments.
_SOURCE_POSITION = {
    _aten.detach.default: 0,
    _aten.clone.default: 0,
    _aten._to_copy.default: 0,
    _aten.copy_.default: 1,
}

# The `compact` and `make_dense` of the mask that was copied to each storage.
_origins: WeakKeyDictionary[torch.UntypedStorage, tuple[Any, Callable[[], Tensor]]]
_origins = WeakKeyDictionary()


class LazyMask(LazyTensor):
    """Eager's additive mask, whose compact form is a `KernelMask`. It records its CPU copies."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = super().__torch_dispatch__(func, types, args, kwargs)
        source = args[_SOURCE_POSITION[func]] if func in _SOURCE_POSITION else None
        if isinstance(source, LazyMask) and source.is_cpu and _is_plain(result):
            _origins[result.untyped_storage()] = source.compact, source.make_dense
        return result


def compact_form_in_training(mask: Tensor) -> Any:
    """Returns the compact form of an unchanged `LazyMask` or of a copy of one, and else None."""
    if mask.requires_grad:
        return None
    if isinstance(mask, LazyMask):
        if mask.dense is None:
            return mask.compact
        compact, make_dense = mask.compact, mask.make_dense
    elif _is_plain(mask) and (origin := _origins.get(mask.untyped_storage())):
        compact, make_dense = origin
    else:
        return None
    original = make_dense()
    is_unchanged = mask.dtype is original.dtype and torch.equal(dense_form(mask), original)
    return compact if is_unchanged else None


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout is torch.strided
