"""Converts between padded batches and the end-to-end sequences of `flash_attn_varlen_func`."""

import torch
from torch import Tensor

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Returns `first_axis_dim` rows, with `values` in the rows `indices` and zeros elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """The inverse of `unpad_input`, with zeros for padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Removes the padding from [batch, tokens, ...], keeping the tokens that either mask marks.

    Returns the kept tokens, their indices in the flattened batch, `cu_seqlens`, the longest
    sequence's length, and the number of tokens that `attention_mask` marks in each sequence.
    """
    used = attention_mask != 0
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_unpad(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Removes the padding from a batch in which each row holds several sequences.

    Each row of the mask lists the lengths of that row's sequences, followed by zeros. The results
    are the first four of `unpad_input`.
    """
    lens = attention_mask_in_length
    kept = torch.arange(lens.shape[-1], device=lens.device) < lens.sum(-1, keepdim=True)
    return _unpad(hidden_states, kept, lens[lens != 0])


def _unpad(states: Tensor, kept: Tensor, lens: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != states.shape[:2]:
        raise ValueError(
            f"the attention mask has shape {list(kept.shape)}; expected {list(states.shape[:2])}, "
            "the batch and tokens of hidden_states"
        )
    indices = kept.flatten().nonzero()[:, 0]
    from_zero = torch.cat([lens.new_zeros(1), lens])
    cu_seqlens = from_zero.cumsum(0, dtype=torch.int32)
    return (
        index_first_axis(states.flatten(0, 1), indices),
        indices,
        cu_seqlens,
        int(from_zero.max()),
    )
