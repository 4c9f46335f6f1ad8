"""A tensor of tokens that grows in place, and otherwise behaves as if `torch.cat` had made it."""

from collections.abc import Callable
from contextlib import nullcontext
from sys import maxsize
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from splitcore._arrays import TorchKind
from splitcore._native import write_token

_LEAST_SPARE_SLOTS = 16
_SHORTCUTS = TorchKind(torch).shortcuts
_storage_uses = torch._C._storage_Use_Count


class CacheError(ValueError, RuntimeError):
    """An invalid use of the cache.

    It has both bases because splitcore's convention is ValueError, and a stock cache raises
    RuntimeError.
    """


class TokenBuffer:
    """One layer's keys or its values, as [batch, heads, tokens, width].

    The tokens lie in a buffer with spare slots, and callers get views of it. Two rules make such a
    view as safe as a copy:

    - The buffer is written only while nothing else refers to its storage. Otherwise the tokens
      first move to a new buffer, so that existing views keep their values.
    - Before a view is handed out, every slot that holds no token is zeroed, because `torch.save`
      writes a view's whole storage.

    Sometimes there is no buffer, and the tokens are an ordinary tensor, which this class never
    writes. That is so after `assign`, and while autograd or a compiler is tracking the tokens.
    """

    # The tokens are in the slots from `_start` up to `_stop`. `_written` is the range of slots that
    # may be nonzero: the tokens, and any dropped tokens that have not been zeroed yet.
    _start: int
    _stop: int
    _written: tuple[int, int]

    def __init__(self, tokens: Tensor | None = None) -> None:
        self._hold(tokens)

    def assign(self, tokens: Tensor | None) -> None:
        if tokens is None or tokens is not self._tokens:
            self._hold(tokens)

    def _hold(self, tokens: Tensor | None) -> None:
        """Makes `tokens` the contents, without copying them, and gives up any buffer."""
        # What `read` returns. If there is a buffer, this is a view of it, or None until it is read.
        self._tokens = tokens
        self._buffer: Tensor | None = None
        self._storage: Any = None

    def __len__(self) -> int:
        if self._buffer is not None:
            return self._stop - self._start
        return 0 if _is_blank(self._tokens) else self._tokens.shape[-2]  # type: ignore[union-attr]

    def read(self) -> Tensor | None:
        """Returns all the tokens, or None if unset. Repeated reads give the same tensor."""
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
        if self._can_take(new):
            start, end, stop = self._start, self._stop, self._stop + new.shape[-2]
            self._slots(end, stop).copy_(new)
            self._stop = stop
            if self._written == (start, end):
                self._written = start, stop
            else:
                self._zero_unused_slots()
        elif not self._move_with(new):
            return self._concatenate(new, limit)
        return self._slots(max(self._start, self._stop - limit), self._stop)

    def append_one_beside(
        self, values: "TokenBuffer", key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """Appends a decode step's `key` to this buffer and its `value` to `values`.

        Returns what both calls of `append` would. In any but the usual case, it changes nothing and
        returns None. It is one function, with most of its tests in C++, because in a running model
        each call of a function takes about a microsecond.
        """
        k_buffer, v_buffer = self._buffer, values._buffer
        if k_buffer is None or v_buffer is None:
            return None
        if self._tokens is not None or values._tokens is not None:
            return None
        start, end = span = self._start, self._stop
        if not (
            span == self._written == values._written == (values._start, values._stop)
            and self._capacity <= 2 * (end + 1 - start + _LEAST_SPARE_SLOTS)
            and _storage_uses(self._storage_handle) == self._own_uses
            and _storage_uses(values._storage_handle) == values._own_uses
            and write_token(
                _SHORTCUTS, end, key, k_buffer, self._address, value, v_buffer, values._address
            )
        ):
            return None
        self._stop = values._stop = end + 1
        self._written = values._written = start, end + 1
        tokens = ..., slice(start, end + 1), slice(None)
        return k_buffer[tokens], v_buffer[tokens]

    def drop(self, oldest: int, newest: int) -> None:
        """Removes `oldest` tokens from the start and `newest` tokens from the end."""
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
        """Reorders the batch for beam search, so that row i becomes the old row `order[i]`.

        `moved` lists the rows that change, and `sources` is `order[moved]`. If the buffer can be
        written in place, only those rows are copied.
        """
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
        """Returns the tokens for internal use. Unlike `read`, it does not zero dropped tokens."""
        return self._view() if self._tokens is None else self._tokens

    def _view(self) -> Tensor:
        return self._slots(self._start, self._stop)

    def _slots(self, first: int, end: int) -> Tensor:
        return self._buffer[..., first:end, :]  # type: ignore[index]

    def _release_view(self) -> None:
        """Drops our reference to `read`'s view, so that only a caller's reference blocks writes.

        If the caller has made the view require gradients, or pointed it at other memory, the view
        becomes the contents and the buffer is given up. The same happens while tracing.
        """
        view = self._tokens
        if view is None or self._buffer is None:
            return
        if _is_traced() or view.requires_grad or not view.is_set_to(self._view()):
            self._hold(view)
        else:
            self._tokens = None

    def _can_take(self, new: Tensor) -> bool:
        """Whether `new` can be copied straight into the buffer."""
        *rows, count, width = new.shape
        return (
            self._buffer is not None
            and self._expected_form == (type(new), new.dtype, new.device, rows, width)
            and not new.requires_grad
            and self._has_room(count)
        )

    def _has_room(self, count: int) -> bool:
        """Whether `count` more tokens can be written, and the buffer is not far too large."""
        stop = self._stop + count
        most = 2 * (stop - self._start + _LEAST_SPARE_SLOTS)
        return stop <= self._capacity <= most and self._is_writable()

    def _is_writable(self) -> bool:
        """Whether the buffer may be written in place, because nothing else can see its storage.

        Every view, NumPy array and DLPack capsule of the buffer raises the storage's use count. A
        view in another process is not counted, but sending it there moves the storage to shared
        memory, which changes its address.
        """
        return (
            _storage_uses(self._storage_handle) == self._own_uses
            and self._storage.data_ptr() == self._address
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

    def _move_with(self, new: Tensor) -> bool:
        """Moves to a buffer that also holds `new`. Returns False if no buffer can hold it."""
        if not _is_plain(new):
            return False
        held = self._tokens
        if self._buffer is None and (held is None or (_is_blank(held) and held.dtype is new.dtype)):
            self._move(new)
            return True
        old = self._tokens_before(new)
        if not (_is_plain(old) and old.device == new.device):
            return False
        self._move(old.to(torch.promote_types(old.dtype, new.dtype)), new)
        return True

    def _concatenate(self, new: Tensor, limit: int) -> Tensor:
        """Appends with `torch.cat`, as a stock layer does, and gives up any buffer."""
        tokens = torch.cat([self._tokens_before(new), new], dim=-2)
        self._hold(tokens)
        return (
            tokens[..., -limit:, :] if limit != maxsize and 0 < limit < tokens.shape[-2] else tokens
        )

    def _replace(self, tokens: Tensor) -> None:
        """Makes a copy of `tokens` the contents, in a new buffer if they can have one."""
        if _is_plain(tokens) and not _is_blank(tokens) and not _is_traced():
            self._move(tokens)
        else:
            self.assign(tokens.clone())

    def _move(self, tokens: Tensor, *later: Tensor) -> None:
        """Copies `tokens`, and any `later` ones, to a new buffer with the dtype of `tokens`."""
        *rows, count, width = tokens.shape
        count += sum(each.shape[-2] for each in later)
        # Grow by only an eighth, because touching fresh memory is slow. The more frequent moves
        # cost little, since every step reads the whole cache anyway.
        spare = max(count // 8, _LEAST_SPARE_SLOTS)
        capacity = count + spare
        # A tensor that is made in inference mode cannot be written outside that mode.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            buffer = tokens.new_empty(*rows, capacity, width)
        torch.cat([tokens, *later, tokens.new_zeros(*rows, spare, width)], dim=-2, out=buffer)
        self._tokens, self._buffer, self._capacity = None, buffer, capacity
        # `_can_take` compares new tokens with this, to see whether they can be copied straight in.
        self._expected_form = Tensor, buffer.dtype, buffer.device, rows, width
        self._start, self._stop = self._written = 0, count
        self._storage = buffer.untyped_storage()
        self._address: int = self._storage.data_ptr()
        self._storage_handle: int = self._storage._cdata
        self._own_uses: int = _storage_uses(self._storage_handle)


def check_shape(new: Tensor, expected: tuple[int, ...]) -> None:
    """Raises unless `new` has the shape `expected`, which leaves out the token axis."""
    if (*new.shape[:-2], new.shape[-1]) != expected:
        sizes = ", ".join(map(str, [*expected[:-1], "tokens", expected[-1]]))
        raise CacheError(
            f"the new tokens have shape {list(new.shape)}; expected the cache's [{sizes}]"
        )


def _is_blank(tokens: Tensor | None) -> bool:
    """Whether `tokens` is None or a placeholder, so that tokens of any shape may follow it.

    transformers starts a layer with the placeholder `torch.tensor([])`.
    """
    return tokens is None or tokens.dim() < 2


def _is_traced() -> bool:
    """Whether a compiler, a tracer or a `torch.func` transform is active.

    None of them can follow a write to a buffer that was made before it started.
    """
    return is_compiling() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def _is_plain(tokens: Tensor) -> bool:
    """Whether `tokens` may be copied into a buffer: not a subclass, and not tracked by autograd."""
    return type(tokens) is Tensor and not (tokens.requires_grad and torch.is_grad_enabled())
