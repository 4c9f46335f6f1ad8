"""Separates the documents of a packed batch that arrive as running totals of their lengths.

A data collator gives the totals as `cu_seq_lens_q` and `cu_seq_lens_k`, and the model passes both
on to its attention function. They count through the whole batch, row after row.

A model passes the totals of its text on to all its parts, such as an image encoder or a layer of
cross attention. So they apply only to the self-attention of text whose tokens they count exactly.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from splitcore._transformers.kernel_masks import kernel_mask_of, lazy_mask
from splitcore._transformers.lazy import dense_form
from splitcore._transformers.lazy_mask import compact_form_in_training
from splitcore._transformers.pattern import Geometry, Pattern, additive_form


def totals_in(options: dict[str, Any], module: Module, query: Tensor, key: Tensor) -> list[Tensor]:
    """Returns the totals of the queries and of the keys, or nothing if they cannot apply."""
    totals = [options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")]
    if totals[0] is None or totals[1] is None or not _attends_to_own_text(module):
        return []
    if not query.ndim == key.ndim == 4 or query.shape[0] != key.shape[0]:
        return []
    return [torch.as_tensor(each).flatten() for each in totals]


def _attends_to_own_text(module: Module) -> bool:
    """Whether the module is self-attention over text, in a model with only one such sequence."""
    config = getattr(module, "config", None)
    if getattr(config, "is_encoder_decoder", False) or "Cross" in type(module).__name__:
        return False
    if getattr(module, "is_cross_attention", False):
        return False
    is_for_text = hasattr(type(config), "vocab_size")
    is_text_encoder = is_for_text and not getattr(config, "is_decoder", False)
    return bool(getattr(module, "is_causal", False) or is_text_encoder)


def with_totals(
    mask: Tensor | None, totals: list[Tensor], query: Tensor, key: Tensor
) -> Tensor | None:
    """Returns a mask that also hides the keys of other documents, and is lazy if `mask` is."""
    batch, _, tokens, _ = query.shape
    ends = _checked_totals(*totals)
    if ends[-1] != batch * tokens or all(end % tokens == 0 for end in ends if end):
        return mask  # The totals count other tokens, or divide no row.
    if key.shape[2] != tokens:
        raise ValueError(
            f"cu_seq_lens_q packs documents into {tokens} tokens, and a cache gives them "
            f"{key.shape[2]} keys; expected no cache, or an empty dynamic one"
        )
    pattern: Pattern | None
    if mask is None:
        pattern = Pattern(Geometry(batch, tokens, tokens).as_tensor())
    else:
        compact = compact_form_in_training(mask)
        fits = compact is not None and mask.shape == (batch, 1, tokens, tokens)
        pattern = compact.pattern if fits else None
        if pattern is None:
            return dense_with_totals(dense_form(mask), totals[0], query, key)
    documents = _documents(totals[0], query)
    if pattern.documents is not None:  # Both must agree, so each pair of numbers becomes one.
        documents += pattern.documents * (len(totals[0]) + 1)
    separated = kernel_mask_of(pattern._replace(documents=documents), query.device)
    return lazy_mask(separated, query.dtype, query.device)


def dense_with_totals(
    mask: Tensor | None, totals: Tensor, query: Tensor, key: Tensor
) -> Tensor | None:
    """Does what `with_totals` does to a dense mask, in a way that a tracer can follow."""
    if key.shape[2] != query.shape[2]:
        return mask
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


def _checked_totals(q_totals: Tensor, k_totals: Tensor) -> list[int]:
    totals: list[int] = q_totals.tolist()
    is_valid = totals[:1] == [0] and totals == sorted(totals)
    if not is_valid or k_totals.tolist() != totals:
        raise ValueError(
            f"cu_seq_lens_q is {totals} and cu_seq_lens_k is {k_totals.tolist()}; expected equal "
            "running totals, which start at 0 and never fall"
        )
    return totals
