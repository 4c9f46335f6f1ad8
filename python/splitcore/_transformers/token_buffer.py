"""A tensor of tokens that grows in place, and otherwise behaves as if `torch.cat` had made it."""

from collections.abc import Callable
from sys import maxsize
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

_LEAST_SPARE_SLOTS = 16


class CacheError(ValueError, RuntimeError):
    """A bad use of the cache. splitcore raises ValueError for it, and transformers RuntimeError."""


class TokenBuffer:
    """One layer's keys or its values, as [batch, heads, tokens, width].

    The tokens lie in a buffer with spare slots, and callers get views of it. Two rules make such a
    view as safe as a copy:

    - The buffer is written only while nobody else refers to its storage. Otherwise the tokens first
      move to a new buffer, and the old one stays as its holders saw it.
    - Before a view is handed out, every slot that holds no token is zeroed, because `torch.save`
      writes a view's whole storage.

    There is no buffer while the tokens are a tensor that was assigned, or that autograd or a
    compiler follows. That tensor is never written.
    """

    # The tokens are in the slots from `_start` to `_stop`. All slots outside `_written` are zero.
    _start: int
    _stop: int
    _written: tuple[int, int]

    def __init__(self, tokens: Tensor | None = None) -> None:
        self._hold(tokens)

    def assign(self, tokens: Tensor | None) -> None:
        if tokens is None or tokens is not self._tokens:
            self._hold(tokens)

    def _hold(self, tokens: Tensor | None) -> None:
        # What `read` returns. If there is a buffer, this is a view of it, or None until it is read.
        self._tokens = tokens
        self._buffer: Tensor | None = None
        self._storage: Any = None

    def __len__(self) -> int:
        if self._buffer is not None:
            return self._stop - self._start
        return 0 if _is_blank(self._tokens) else self._tokens.shape[-2]  # type: ignore[union-attr]

    def read(self) -> Tensor | None:
        if self._tokens is None and self._buffer is not None:
            if self._written != (self._start, self._stop):
                if _is_traced():
                    self._hold(self._view().clone())
                    return self._tokens
                if self._is_writable():
                    self._zero_unused_slots()
                else:
                    self._move(self._view())
            self._tokens = self._view()
        return self._tokens

    def append(self, new: Tensor, limit: int = maxsize) -> Tensor:
        """Adds tokens, and returns all of them, or the newest `limit`."""
        if _is_traced():
            return self._concatenate(new, limit)
        if self._tokens is not None:
            self._release_view()
        *rows, count, width = new.shape
        fits = (
            self._buffer is not None
            and self._form == (type(new), new.dtype, new.device, rows, width)
            and not new.requires_grad
            and self._has_room(count)
        )
        if not fits and not self._make_room(new):
            return self._concatenate(new, limit)
        start, end, stop = self._start, self._stop, self._stop + count
        self._slots(end, stop).copy_(new)
        self._stop = stop
        if self._written == (start, end):
            self._written = start, stop
        else:
            self._zero_unused_slots()
        return self._slots(max(start, stop - limit), stop)

    def drop(self, oldest: int, newest: int) -> None:
        """Removes that many tokens from each end."""
        if not (oldest or newest):
            return
        if self._tokens is not None:
            self._release_view()
        if self._buffer is not None:
            self._start += oldest
            self._stop -= newest
        elif self._tokens is not None:
            self.assign(self._tokens[..., oldest : len(self) - newest, :].clone())

    def select(self, pick_rows: Callable[[Tensor], Tensor]) -> None:
        """Replaces the batch with the rows that `pick_rows` takes from it."""
        self._replace(pick_rows(self._current()))

    def reorder(self, order: Tensor, moved: Tensor, sources: Tensor) -> None:
        """Row i becomes the old row `order[i]`. Only the rows `moved` change, to `sources`."""
        self._release_view()
        if self._buffer is not None and len(order) == len(self._buffer) and self._is_writable():
            tokens = self._view()
            tokens[moved] = tokens[sources]
        else:
            self.select(lambda tokens: tokens[order.to(tokens.device)])

    def __reduce__(self) -> tuple[Any, ...]:
        """Saves the tokens alone, without the spare slots."""
        is_unset = self._buffer is None and self._tokens is None
        return TokenBuffer, (None if is_unset else self._current().clone(),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TokenBuffer":
        copy = TokenBuffer()
        if self._buffer is not None or self._tokens is not None:
            copy._replace(self._current())
        return copy

    def _current(self) -> Tensor:
        """The tokens, for use inside this class: their storage may hold dropped ones too."""
        return self._view() if self._tokens is None else self._tokens

    def _view(self) -> Tensor:
        return self._slots(self._start, self._stop)

    def _slots(self, first: int, end: int) -> Tensor:
        """`buffer[..., first:end, :]`, by the quickest call that makes it."""
        width = self._width
        shape = *self._rows, end - first, width
        return self._buffer.as_strided(shape, self._strides, first * width)  # type: ignore[union-attr]

    def _release_view(self) -> None:
        """Forgets the view that `read` returned, so that only its other holders count as users.

        A view that the caller made require gradients, or pointed elsewhere, replaces the buffer.
        """
        view = self._tokens
        if view is None or self._buffer is None:
            return
        if _is_traced() or view.requires_grad or not view.is_set_to(self._view()):
            self._hold(view)
        else:
            self._tokens = None

    def _has_room(self, count: int) -> bool:
        """Whether `count` more tokens can be written, and the buffer is not far too large."""
        stop = self._stop + count
        most = 2 * (stop - self._start + _LEAST_SPARE_SLOTS)
        return stop <= self._capacity <= most and self._is_writable()

    def _is_writable(self) -> bool:
        """Every view, NumPy array and DLPack capsule of the buffer counts as a user of its storage.

        Another process does not, but sending it a view moves the storage to shared memory.
        """
        storage = self._storage
        return (
            torch._C._storage_Use_Count(storage._cdata) == self._own_uses
            and storage.data_ptr() == self._address
            and not self._buffer.requires_grad  # type: ignore[union-attr]
        )

    def _zero_unused_slots(self) -> None:
        first, end = self._written
        if first < self._start:
            self._slots(first, self._start).zero_()
        if end > self._stop:
            self._slots(self._stop, end).zero_()
        self._written = self._start, self._stop

    def _tokens_before(self, new: Tensor) -> Tensor:
        """The tokens so far, after checking that `new` can follow them."""
        if self._buffer is None and _is_blank(self._tokens):
            dtype = new.dtype if self._tokens is None else self._tokens.dtype
            return new.new_empty((*new.shape[:-2], 0, new.shape[-1]), dtype=dtype)
        old = self._current()
        check_shape(new, (*old.shape[:-2], old.shape[-1]))
        return old

    def _make_room(self, new: Tensor) -> bool:
        """Moves to a buffer that can take `new`. Returns False if only `torch.cat` can add it."""
        old = self._tokens_before(new)
        if not (_is_plain(old) and _is_plain(new) and old.device == new.device):
            return False
        self._move(old.to(torch.promote_types(old.dtype, new.dtype)), new.shape[-2])
        return True

    def _concatenate(self, new: Tensor, limit: int) -> Tensor:
        tokens = torch.cat([self._tokens_before(new), new], dim=-2)
        self._hold(tokens)
        return (
            tokens[..., -limit:, :] if limit != maxsize and 0 < limit < tokens.shape[-2] else tokens
        )

    def _replace(self, tokens: Tensor) -> None:
        """Holds a copy of `tokens`."""
        if _is_plain(tokens) and not _is_blank(tokens) and not _is_traced():
            self._move(tokens)
        else:
            self.assign(tokens.clone())

    def _move(self, tokens: Tensor, coming: int = 0) -> None:
        """Copies `tokens` to a new buffer, whose next `coming` slots the caller must fill."""
        *rows, count, width = tokens.shape
        used = count + coming
        # Little is spare: every step reads the whole cache anyway, and fresh pages are slow.
        capacity = used + max(used // 8, _LEAST_SPARE_SLOTS)
        with torch.inference_mode(False):  # Otherwise it could not be written outside that mode.
            buffer = tokens.new_empty(*rows, capacity, width)
        buffer[..., :count, :] = tokens
        buffer[..., used:, :] = 0
        self._tokens, self._buffer, self._capacity = None, buffer, capacity
        self._rows, self._width, self._strides = rows, width, buffer.stride()
        self._form = Tensor, buffer.dtype, buffer.device, rows, width
        self._start, self._stop = self._written = 0, count
        self._storage = buffer.untyped_storage()
        self._address: int = self._storage.data_ptr()
        self._own_uses: int = torch._C._storage_Use_Count(self._storage._cdata)


def check_shape(new: Tensor, expected: tuple[int, ...]) -> None:
    """`expected` is the cache's shape without its token axis."""
    if (*new.shape[:-2], new.shape[-1]) != expected:
        sizes = ", ".join(map(str, [*expected[:-1], "tokens", expected[-1]]))
        raise CacheError(
            f"the new tokens have shape {list(new.shape)}; expected the cache's [{sizes}]"
        )


def _is_blank(tokens: Tensor | None) -> bool:
    """transformers starts a layer with `torch.tensor([])`, which tokens of any shape may follow."""
    return tokens is None or tokens.dim() < 2


def _is_traced() -> bool:
    """Compilers and `torch.func` cannot follow a write to a buffer that they did not see made."""
    return is_compiling() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def _is_plain(tokens: Tensor) -> bool:
    return type(tokens) is Tensor and not (tokens.requires_grad and torch.is_grad_enabled())
