"""A model's mask, described by a few small tensors.

Everything that changes from call to call is in a tensor, so one compiled graph serves every
length, offset and padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitcore._transformers.mask_functions import Band

UNBOUNDED = 2**40  # The size of a band's side that has no limit.


class Geometry(NamedTuple):
    """A mask's sizes and its band.

    Query i stands at key i + `offset`, and sees the keys from `left` before that to `right` after.
    """

    batch: int
    queries: int
    keys: int
    offset: Any = 0
    left: int = UNBOUNDED
    right: int = UNBOUNDED

    def as_tensor(self) -> Tensor:
        """The offset may itself be a tensor, as a static cache's is. A graph must not read that."""
        if not isinstance(self.offset, Tensor):
            return torch.tensor(list(self), dtype=torch.int64, device="cpu")
        numbers = self._replace(offset=0).as_tensor()
        numbers[self._fields.index("offset")] = self.offset
        return numbers

    def band(self) -> Band:
        sides = {"left": self.left, "right": self.right}
        return {side: size for side, size in sides.items() if size != UNBOUNDED}


class Pattern(NamedTuple):
    """A query sees a key if the band and each of the other fields allow it."""

    # A `Geometry`, as int64 on the CPU.
    geometry: Tensor
    # Boolean [batch, keys], and false at padding.
    used: Tensor | None = None
    # Integer [batch, tokens]. A query sees only the keys that have its own number.
    documents: Tensor | None = None
    # Integer [batch, tokens], and only with `documents`. The band applies to these, in place of the
    # tokens' indices.
    positions: Tensor | None = None
    # Boolean [batch, 1, queries, keys], for a mask that the other fields cannot describe.
    keep: Tensor | None = None

    def visible(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Builds the boolean mask. `shape` is [batch, 1, queries, keys]."""
        if self.keep is not None and self.documents is None:
            return self.keep
        *_, offset, left, right = self.geometry.unbind()
        if self.positions is None:
            query_at = torch.arange(shape[2], device=device)[:, None] + offset
            key_at = torch.arange(shape[3], device=device)
        else:
            query_at, key_at = self.positions[:, None, :, None], self.positions[:, None, None]
        visible = (key_at >= query_at - left) & (key_at <= query_at + right)
        if self.used is not None:
            visible = visible & self.used[:, None, None]
        if self.documents is not None:
            visible = visible & (self.documents[:, None, :, None] == self.documents[:, None, None])
        if self.keep is not None:
            visible = visible & self.keep
        return visible.expand(*shape)

    def additive(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Builds the mask in eager's form."""
        return additive_form(self.visible(shape, device), dtype)

    def document_lengths(self) -> list[int] | None:
        """Returns the documents' lengths, in order through the whole batch.

        Returns None unless each document is one run of tokens, with consecutive positions.
        """
        assert self.documents is not None
        steps = self.documents.long().diff()
        if (steps < 0).any():
            return None
        if self.positions is not None and ((steps == 0) & (self.positions.diff() != 1)).any():
            return None
        runs = (row.unique_consecutive(return_counts=True)[1] for row in self.documents)
        return [length for lengths in runs for length in lengths.tolist()]


def additive_form(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts a boolean mask to eager's form: 0 where true, else the lowest finite number."""
    return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
