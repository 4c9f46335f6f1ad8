"""Serves the commonest inference calls with few steps in Python: those with no padding or window.

Between two calls, the model's weights push our code out of the CPU's caches. In a decode step or on
a short prompt, the full checks would then take as long as the kernel.

A module gets the shortcut only after one of its calls has passed the full checks.
"""

from functools import cache
from typing import Any
from weakref import finalize

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from splitcore._arrays import TorchKind
from splitcore._native import attend_plain
from splitcore._refusals import is_refusal
from splitcore._transformers.eager import SERVED_KEYWORDS, Eager
from splitcore._transformers.lazy_mask import LazyMask
from splitcore._transformers.weights import may_need_weights_without_keyword

_SHORTCUTS = TorchKind(torch).shortcuts
# The keywords that only the full path handles.
_FULL_PATH_KEYWORDS = frozenset(SERVED_KEYWORDS) - {"scaling", "dropout"} | {
    "output_attentions",
    "cu_seq_lens_q",
    "read_index",
    "block_indices",
}

# For each module that has the shortcut, by its id, the keywords that need the full path. A
# `WeakKeyDictionary` would be slower to look in.
_barred_keywords: dict[int, frozenset[str]] = {}


def offer_shortcut(module: torch.nn.Module, eager: Eager) -> None:
    """Gives the shortcut to a module whose call was served in evaluation mode, with no dropout."""
    if id(module) in _barred_keywords:
        return
    if not (eager.gives_indices_in_place_of_mask or may_need_weights_without_keyword(module)):
        _barred_keywords[id(module)] = _with_own_keywords(eager.other_keywords)
        finalize(module, _barred_keywords.pop, id(module), None)


@cache  # A model's layers then share one set, which stays in the CPU's cache.
def _with_own_keywords(keywords: tuple[str, ...]) -> frozenset[str]:
    return _FULL_PATH_KEYWORDS.union(keywords)


def try_shortcut(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    options: dict[str, Any],
) -> Tensor | None:
    """Returns attention's output, or None if the call needs the full path.

    The native call declines any tracer, and all but plain CPU tensors that need no gradients.
    """
    barred, scale = _barred_keywords.get(id(module)), options.get("scaling")
    if barred is None or module.training or options.get("dropout") or type(scale) is not float:
        return None
    is_causal = False
    if mask is not None:
        form = mask.compact.simple_form if type(mask) is LazyMask and mask.dense is None else None
        # A model may use a mask for a call with other sizes, to which it then broadcasts.
        is_causal = form == "causal" and mask.shape[2:] == (query.shape[-2], key.shape[-2])
        if form != "none" and not is_causal:
            return None
    if not barred.isdisjoint(options) or _active_collector.get():
        return None
    try:
        out: Tensor | None = attend_plain(_SHORTCUTS, query, key, value, scale, is_causal)
    except (TypeError, ValueError) as error:
        if not is_refusal(error):
            raise
        return None
    return out
