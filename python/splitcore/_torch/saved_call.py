"""Divides a call of `attention` into the tensors and the settings that its backward pass needs.

Autograd saves the tensors, so it notices a change in place, and saved-tensor hooks can offload or
recompute them. Everything else is copied, because the caller may change a list or a NumPy array
before the backward pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from splitcore._arrays import as_floats, borrow, without_repeats_index
from splitcore._mask import Mask
from splitcore._numbers import as_seed, integers, real
from splitcore._tensor_checks import refuse_gradients

# Keywords of `attention`.
Options = dict[str, Any]

# The tensors that have gradients, named as in `Gradients`, and then those that are constants.
INPUTS = ("q", "k", "v", "bias", "sinks", "q_extra", "k_extra")
_NAMES = (*INPUTS[:5], "qk_extra[0]", "qk_extra[1]", "alibi_slopes", "mask.tree", "mask.keep")
# A call with a block mask has more constants after those: the first of these fields, or all three.
_BLOCK_FIELDS = ("blocks", "partial_index", "partial_masks")

_NOT_SETTINGS = frozenset(
    ("bias", "sinks", "qk_extra", "alibi_slopes", "return_lse", "out", "out_dtype")
)
_LENGTHS = frozenset(("q_lens", "kv_lens", "q_starts", "kv_starts"))
_NUMBERS = _LENGTHS | {"scale", "softcap", "dropout", "seed"}


def take_apart(q: Any, k: Any, v: Any, options: Options) -> tuple[list[Tensor | None], Options]:
    """Returns the call's tensors, of which the first are `INPUTS`, and its other keywords.

    Those keywords hold no array, and leave out the ones that only choose the form of the result.
    """
    if not isinstance(q, Tensor):
        raise TypeError(
            f"q is a {type(q).__name__}, and another input requires gradients; expected a PyTorch "
            "tensor"
        )
    settings = {
        name: _as_numbers(value, name) if name in _NUMBERS else value
        for name, value in options.items()
        if value is not None and name not in _NOT_SETTINGS
    }
    get = options.get
    sinks, slopes, extra, mask = get("sinks"), get("alibi_slopes"), get("qk_extra"), get("mask")
    if sinks is not None:
        sinks = as_floats(sinks, "sinks", q)
    if isinstance(slopes, Tensor):
        refuse_gradients(slopes, "alibi_slopes")
    elif slopes is not None:
        slopes = as_floats(slopes, "alibi_slopes", q)
    if extra is None:
        extra = None, None
    elif not isinstance(extra, tuple | list) or len(extra) != 2 or any(x is None for x in extra):
        raise TypeError(f"qk_extra is a {type(extra).__name__}; expected a pair of arrays")
    tree, keep = (mask.tree, mask.keep) if isinstance(mask, Mask) else (None, None)
    if tree is not None or keep is not None:
        settings["mask"] = replace(settings["mask"], tree=None, keep=None)

    arrays = (q, k, v, get("bias"), sinks, *extra, slopes, tree, keep)
    tensors = [
        None if x is None and name not in ("k", "v") else _saveable(x, name)
        for x, name in zip(arrays, _NAMES, strict=True)
    ]
    if getattr(mask, "blocks", None) is not None:
        fields = [name for name in _BLOCK_FIELDS if hasattr(mask, name)]
        tensors += [_saveable(getattr(mask, name), f"mask.{name}") for name in fields]
        settings["mask"] = replace(settings["mask"], **dict.fromkeys(fields))
    return tensors, settings


def put_together(tensors: Sequence[Any], settings: Options) -> tuple[Any, Any, Any, Options]:
    """The inverse of `take_apart`. Returns q, k, v and the keywords."""
    q, k, v, bias, sinks, q_extra, k_extra, slopes, tree, keep, *blocks = tensors
    options = {**settings, "bias": bias, "sinks": sinks, "alibi_slopes": slopes}
    if q_extra is not None:
        options["qk_extra"] = q_extra, k_extra
    if tree is not None or keep is not None or blocks:
        block_fields = dict(zip(_BLOCK_FIELDS, blocks, strict=False))
        options["mask"] = replace(settings["mask"], tree=tree, keep=keep, **block_fields)
    return q, k, v, options


def _as_numbers(value: Any, name: str) -> Any:
    """Converts a keyword that may be a list or an array to new Python numbers."""
    if name in _LENGTHS:
        return integers(value, name)
    return as_seed(value) if name == "seed" else real(value, name)


def _saveable(array: Any, name: str) -> Tensor:
    """Returns a tensor that autograd can save: `array` itself, or else a copy of it."""
    if isinstance(array, Tensor):
        return compact_copy(array) if array.is_inference() else array
    borrow(array, name)
    if not isinstance(array, np.ndarray):
        return compact_copy(from_dlpack(array))
    copy = np.array(array[without_repeats_index(array.strides)], array.dtype.newbyteorder("="))
    if copy.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16).expand(array.shape)
    return torch.from_numpy(copy).expand(array.shape)


def compact_copy(x: Tensor) -> Tensor:
    """Copies x. An axis that x repeats with a stride of 0 takes no memory in the copy either."""
    return without_repeats(x).clone().expand(x.shape)


def without_repeats(x: Tensor) -> Tensor:
    """Returns a view of x with one element of each axis whose stride is 0."""
    return x[without_repeats_index(x.stride())]
