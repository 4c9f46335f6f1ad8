"""Separates the documents of a packed batch that arrive as running totals of their lengths.

A data collator gives the totals as `cu_seq_lens_q` and `cu_seq_lens_k`, and the model passes both
on to its attention function. They count through the whole batch, row after row.

A model may also pass the totals of its text on to another part, such as its image encoder. So they
apply only to a self-attention call whose tokens they count exactly.
"""

from typing import Any

import torch
from torch import Tensor

from splitcore._transformers.kernel_masks import kernel_mask_of, lazy_mask
from splitcore._transformers.lazy import dense_form
from splitcore._transformers.lazy_mask import compact_form_in_training
from splitcore._transformers.pattern import Geometry, Pattern, additive_form


def totals_in(options: dict[str, Any], query: Tensor, key: Tensor) -> list[Tensor]:
    """Returns the totals of the queries and of the keys, or nothing if they cannot apply."""
    totals = [options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")]
    tensors = [each for each in totals if isinstance(each, Tensor)]
    if len(tensors) < 2 or not query.ndim == key.ndim == 4:
        return []
    return tensors if query.shape[0] == key.shape[0] and query.shape[2] == key.shape[2] else []


def with_totals(mask: Tensor | None, totals: list[Tensor], query: Tensor) -> Tensor | None:
    """Returns a mask that also hides the keys of other documents, and is lazy if `mask` is."""
    batch, _, tokens, _ = query.shape
    if _checked_total(*totals) != batch * tokens:
        return mask
    pattern: Pattern | None
    if mask is None:
        pattern = Pattern(Geometry(batch, tokens, tokens).as_tensor())
    else:
        compact = compact_form_in_training(mask)
        fits = compact is not None and mask.shape == (batch, 1, tokens, tokens)
        pattern = compact.pattern if fits else None
        if pattern is None:
            return dense_with_totals(dense_form(mask), totals[0], query)
    documents = _documents(totals[0], query)
    if pattern.documents is not None:  # Both must agree, so each pair of numbers becomes one.
        documents += pattern.documents * (len(totals[0]) + 1)
    separated = kernel_mask_of(pattern._replace(documents=documents), query.device)
    return lazy_mask(separated, query.dtype, query.device)


def dense_with_totals(mask: Tensor | None, totals: Tensor, query: Tensor) -> Tensor:
    """Does what `with_totals` does to a dense mask, in a way that a tracer can follow."""
    documents = _documents(totals, query)
    keep = (documents[:, None, :, None] == documents[:, None, None]) | (
        totals[-1].to(query.device) != documents.numel()
    )
    if mask is None or mask.dtype is torch.bool:
        return additive_form(keep if mask is None else keep & mask, query.dtype)
    return torch.where(keep, mask, torch.finfo(mask.dtype).min)


def _documents(totals: Tensor, query: Tensor) -> Tensor:
    """Returns the number of each token's document, as [batch, tokens]."""
    batch, _, tokens, _ = query.shape
    indices = torch.arange(batch * tokens, device=query.device).view(batch, tokens)
    return torch.bucketize(indices, totals.to(indices), right=True)


def _checked_total(q_totals: Tensor, k_totals: Tensor) -> int:
    """Returns the number of tokens that the totals count."""
    totals = q_totals.tolist()
    is_valid = q_totals.ndim == 1 and totals[:1] == [0] and totals == sorted(totals)
    if not is_valid or k_totals.tolist() != totals:
        raise ValueError(
            f"cu_seq_lens_q is {totals} and cu_seq_lens_k is {k_totals.tolist()}; expected equal "
            "running totals, which start at 0 and never fall"
        )
    return int(totals[-1])
