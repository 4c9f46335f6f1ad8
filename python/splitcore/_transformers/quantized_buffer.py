"""A tensor of tokens that is stored as codes and scales, and dequantised only when it is used."""

from collections.abc import Callable
from sys import maxsize
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitcore._graphs import outside_graphs
from splitcore._quantized import Format, Quantized, quantize
from splitcore._transformers import large_columns
from splitcore._transformers.lazy import LazyTensor, compact_form, dense_form
from splitcore._transformers.token_buffer import TokenBuffer, check_shape


class StoredTokens(NamedTuple):
    """Quantised tokens. `codes`, `scales` and `exact` are each [batch, heads, tokens, some width].

    A token's value is its codes times its scales, plus its row of `exact`. `exact` holds the
    outlier channels, unrounded, and `columns` holds their indices for each head. Both are None if
    there are no outlier channels.
    """

    codes: Tensor
    scales: Tensor
    format: Format
    width: int
    exact: Tensor | None
    columns: Tensor | None  # [heads, exact's width]

    def dequantize(self) -> Tensor:
        """The tokens, as float32."""
        rounded = Quantized(self.codes, self.scales, format=self.format, width=self.width)
        tokens: Tensor = rounded.dequantize()
        if self.exact is not None and self.columns is not None:
            tokens.scatter_add_(3, index_of(self.columns, tokens), self.exact.float())
        return tokens


def index_of(columns: Tensor, tokens: Tensor) -> Tensor:
    """Expands `columns`, [heads, n], to a `gather` or `scatter` index for `tokens`' last axis."""
    batch, heads, count, _ = tokens.shape
    width = columns.shape[1]
    return columns.as_strided((batch, heads, count, width), (0, width, 0, 1))


class LazyTokens(LazyTensor):
    """A lazy tensor whose compact form is a `StoredTokens`, which our attention reads in place."""

    @staticmethod
    def of(stored: StoredTokens, dtype: torch.dtype) -> Tensor:
        def dequantize() -> Tensor:
            with torch.inference_mode(False):  # The result may be edited outside inference mode.
                return stored.dequantize().to(dtype)

        batch, heads, count, _ = stored.codes.shape
        shape = batch, heads, count, stored.width
        lazy: LazyTokens = Tensor._make_wrapper_subclass(LazyTokens, shape, dtype=dtype)
        lazy.compact, lazy.dense, lazy.make_dense = stored, None, dequantize
        return lazy

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stays lazy when only the float dtype changes, as it does under autocast."""
        dtype = args[0] if len(args) == 1 and not kwargs else None
        is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
        if is_float and dtype != self.dtype and self.dense is None:
            return LazyTokens.of(self.compact, args[0])
        return super().to(*args, **kwargs)


class QuantizedBuffer:
    """One layer's keys or its values in a quantised format, with the methods of `TokenBuffer`.

    An outlier channel would set the scale of every token, and leave the other channels few distinct
    codes. With `keeps_large_columns`, the buffer looks for outlier channels. Once it finds one, it
    stores that channel unrounded, with zero in the codes, for that update's tokens and all later
    ones. Earlier tokens keep their codes, so no token is rounded twice.
    """

    _tokens: Tensor | None

    def __init__(self, format: Format, keeps_large_columns: bool) -> None:
        self._format, self._keeps_large_columns = format, keeps_large_columns
        self.assign(None)

    def assign(self, tokens: Tensor | None) -> None:
        if tokens is not None and tokens is self._tokens:
            return
        # What `read` returns: a tensor that was assigned, or one that `read` made. The caller may
        # edit it in place, so `_store_changes` looks for edits before the codes next change.
        self._tokens = tokens
        # A buffer for each of "codes" and "scales" and, when they are needed, "exact" and
        # "gradient_path".
        self._parts: dict[str, TokenBuffer] = {}
        # The indices of each head's outlier channels, as [heads, n], in the order in which they
        # were found.
        self._columns: Tensor | None = None
        # For each outlier channel, the position of the first token that stores it unrounded.
        self._found_at: list[int] = []
        # The next token's position. It includes the tokens that have left a window.
        self._position = 0

    def assign_codes(self, codes: Tensor, scales: Tensor, width: int, dtype: torch.dtype) -> None:
        """Replaces the contents with tokens that are already quantised, as in an old pickle."""
        self.assign(None)
        self._parts = {"codes": TokenBuffer(codes), "scales": TokenBuffer(scales)}
        self._shape, self._dtype = (*codes.shape[:2], width), dtype
        self._position = codes.shape[2]

    def __len__(self) -> int:
        return len(self._parts["codes"] if self._parts else TokenBuffer(self._tokens))

    def read(self) -> Tensor | None:
        if self._tokens is None and self._parts:
            self._tokens = self._join({name: part.read() for name, part in self._parts.items()})
        return self._tokens

    @outside_graphs
    def append(self, new: Tensor, limit: int = maxsize) -> Tensor:
        """Adds tokens, and returns all of them, or the newest `limit`."""
        if self._tokens is not None:
            self._store_changes()
        new = dense_form(new)
        if self._parts:
            check_shape(new, self._shape)
        rest = new.detach() if new.requires_grad else new
        exact = None
        if self._keeps_large_columns and new.numel():
            rest, exact = self._take_large_columns(rest)
        elif self._columns is not None:
            rest, exact = _split(rest, self._columns)
        rounded = quantize(rest, self._format)
        if not self._parts:
            self._parts = {"codes": TokenBuffer(), "scales": TokenBuffer()}
            self._shape, self._dtype = (*new.shape[:2], new.shape[3]), new.dtype
        elif new.dtype != self._dtype:
            self._dtype = torch.promote_types(self._dtype, new.dtype)

        pieces = {"codes": rounded.data, "scales": rounded.scale}
        if exact is not None:
            self._pad_stored_tokens("exact", exact)
            pieces["exact"] = exact
        if new.requires_grad and torch.is_grad_enabled():
            # These zeros are added to the dequantised tokens, so that gradients reach `new` as if
            # it had not been rounded: a straight-through estimator.
            self._pad_stored_tokens("gradient_path", new)
            pieces["gradient_path"] = new - new.detach()
        elif "gradient_path" in self._parts:
            if torch.is_grad_enabled():
                pieces["gradient_path"] = torch.zeros_like(new)
            else:
                del self._parts["gradient_path"]
        self._position += new.shape[2]
        return self._join({name: self._parts[name].append(pieces[name], limit) for name in pieces})

    def drop(self, oldest: int, newest: int) -> None:
        """Removes `oldest` tokens from the start and `newest` tokens from the end.

        Outlier channels that were found only in the removed newest tokens are forgotten too.
        """
        if not (oldest or newest):
            return
        self._store_changes()
        for part in self._parts.values():
            part.drop(oldest, newest)
        self._position -= newest
        if self._columns is not None and self._found_at[-1] >= self._position:
            self._found_at = [first for first in self._found_at if first < self._position]
            if kept := len(self._found_at):
                self._columns = self._columns[:, :kept].clone()
                self._parts["exact"].select(lambda exact: exact[..., :kept])
            else:
                self._columns = None
                del self._parts["exact"]

    def select(self, pick_rows: Callable[[Tensor], Tensor]) -> None:
        self._store_changes()
        for part in self._parts.values():
            part.select(pick_rows)
        self._shape = len(self._part("codes")), *self._shape[1:]

    def reorder(self, order: Tensor, moved: Tensor, sources: Tensor) -> None:
        self._store_changes()
        for part in self._parts.values():
            part.reorder(order, moved, sources)
        self._shape = len(order), *self._shape[1:]

    def __getstate__(self) -> dict[str, Any]:
        tokens = self._tokens if self._is_changed() else None
        return {**vars(self), "_tokens": None if tokens is None else tokens.detach().clone()}

    def _part(self, name: str) -> Tensor:
        tokens = self._parts[name].read()
        assert tokens is not None
        return tokens

    def _stored(self, parts: dict[str, Any]) -> StoredTokens:
        codes, scales, exact = parts["codes"], parts["scales"], parts.get("exact")
        return StoredTokens(codes, scales, self._format, self._shape[2], exact, self._columns)

    def _join(self, parts: dict[str, Any]) -> Tensor:
        """Returns the tensor that a model sees, which is lazy unless gradients flow through it."""
        tokens = LazyTokens.of(self._stored(parts), self._dtype)
        if "gradient_path" not in parts:
            return tokens
        with torch.enable_grad():
            return dense_form(tokens) + parts["gradient_path"]  # type: ignore[no-any-return]

    def _newest(self, count: int) -> Tensor:
        """Dequantises the newest `count` tokens to float32, or all of them if there are fewer."""
        first = max(len(self) - count, 0)
        newest = {name: self._part(name)[:, :, first:] for name in self._parts}
        return self._stored(newest).dequantize()

    def _is_changed(self) -> bool:
        """Whether `_tokens` was assigned or edited, so that the codes are out of date."""
        tokens = self._tokens
        if tokens is None or not self._parts:
            return tokens is not None
        if tokens.requires_grad and tokens.is_leaf:
            return True
        if compact_form(tokens) is not None:
            return False
        return not torch.equal(tokens, self._newest(len(self)).to(self._dtype))

    def _store_changes(self) -> None:
        """Quantises `_tokens` anew if it was assigned or edited, and then forgets it."""
        tokens = self._tokens if self._is_changed() else None
        if tokens is not None and tokens.dim() > 1:
            # Quantise into a second buffer, so that a refusal leaves this one as it was.
            changed = QuantizedBuffer(self._format, self._keeps_large_columns)
            changed.append(tokens)
            vars(self).update(vars(changed))
        self._tokens = None

    def _take_large_columns(self, new: Tensor) -> tuple[Tensor, Tensor | None]:
        """Looks for new outlier channels, and splits `new` into (what to quantise, outliers).

        The full search is slow, so it runs only if `has_spike` finds a very large element in `new`,
        or the count of tokens reaches a multiple of `RUN_TOKENS` or a power of two.
        """
        _, heads, count, _ = new.shape
        known = self._columns
        # int4 has so few codes that it keeps outlier channels even if none is severe.
        only_severe = known is None and self._format != "int4"
        start, end, run = self._position, self._position + count, large_columns.RUN_TOKENS
        if start // run == end // run and start.bit_length() == end.bit_length():
            rest, exact = (new, None) if known is None else _split(new, known)
            if not large_columns.has_spike(rest, len(self._found_at), only_severe):
                return rest, exact
        quantize(new[:, :, :0], self._format)  # Refuses a bad tensor before anything changes.
        recent = new
        if count < run and len(self):
            recent = torch.cat([self._newest(run - count), new], dim=2)
        if known is None:
            known = new.new_empty(heads, 0, dtype=torch.long)
        found = large_columns.find_large_columns(recent, known, only_severe)
        if found.numel():
            self._columns = torch.cat([known, found], dim=1)
            self._found_at = self._found_at + [start] * found.shape[1]
        return (new, None) if self._columns is None else _split(new, self._columns)

    def _pad_stored_tokens(self, name: str, new: Tensor) -> None:
        """Makes the buffer `name` as wide as `new`, with zeros for the tokens already stored.

        The buffer is created if it is missing. "exact" grows when this update has found more
        outlier channels.
        """
        part = self._parts.get(name)
        if part is None:
            zeros = new.new_zeros(*new.shape[:2], len(self), new.shape[3])
            self._parts[name] = TokenBuffer(zeros)
        elif name == "exact" and self._found_at[-1] == self._position:
            part.select(lambda old: torch.nn.functional.pad(old, (0, new.shape[3] - old.shape[3])))


def _split(tokens: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `tokens` with each head's `columns` set to zero, and the values of those columns."""
    index = index_of(columns, tokens)
    return tokens.scatter(3, index, 0), tokens.gather(3, index)
