"""Supports sparse models, in which an indexer selects the keys that each query sees.

Under "eager" and "sdpa", such a model puts the selection into its mask. Under any other
implementation, some models pass it only as a keyword that is meant for a sparse GPU kernel. This
file gets the selection back into the mask.
"""

import copy
from typing import Any

import torch
from torch import Tensor

from splitcore._transformers import NAME, source
from splitcore._transformers.pattern import additive_form
from splitcore._transformers.variants import variants


def with_selection(
    module: Any, query: Tensor, keys: int, mask: Tensor | None, options: dict[str, Any]
) -> Tensor | None:
    """Returns an additive mask that also hides the keys that the indexer did not select.

    The selection is `indices` or `block_indices` in `options`. With neither, `mask` is returned as
    it is.
    """
    if (indices := options.get("indices")) is not None:  # [batch, queries, selected]
        selected = _selected(indices[:, None], keys)
    elif (blocks := options.get("block_indices")) is not None:  # [batch, heads, queries, selected]
        size = module.indexer.block_size
        selected = _selected(blocks, -(-keys // size)).repeat_interleave(size, 3)[..., :keys]
        selected = selected.repeat_interleave(query.shape[1] // blocks.shape[1], 1)
    else:
        return mask
    if mask is None or mask.dtype is torch.bool:
        return additive_form(selected if mask is None else selected & mask, query.dtype)
    return torch.where(selected, mask, torch.finfo(mask.dtype).min)


def _selected(indices: Tensor, count: int) -> Tensor:
    """Booleans [..., count] that are true at `indices`. An index of -1 selects nothing."""
    selected = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    return selected.scatter(-1, indices.long() + 1, True)[..., 1:]


def keep_selection_in_mask(module: Any) -> None:
    """Makes the indexer of a module on "splitcore" behave as it does on "eager".

    This applies to an indexer that tests the implementation's name itself, as MiniMax-M3's does.
    Under any name but "eager" and "sdpa", its model drops the mask. The padding is lost with it,
    and cannot be recovered from the selected blocks. So the indexer gets a copy of the config that
    says "eager". It gets the module's own config back when the module leaves "splitcore".
    """
    indexer = getattr(module, "indexer", None)
    indexer_class: type = type(indexer)
    if indexer is None or not source.has_branch_for_eager_and_sdpa(indexer_class):
        return
    indexer.config = module.config
    if module.config._attn_implementation in variants:
        indexer.config = copy.copy(module.config)
        indexer.config._attn_implementation_internal = "eager"


def refuse_dropped_mask(module: torch.nn.Module) -> None:
    """Raises for a model that was switched to "splitcore" without `keep_selection_in_mask`."""
    raise ValueError(
        f"{type(module).__name__} passes block_indices in place of its mask; "
        f"expected the model to be switched with set_attn_implementation({NAME!r})"
    )
