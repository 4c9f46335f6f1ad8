"""The layers of `Cache`: transformers' dynamic layers, with their tokens in our buffers."""

from abc import ABCMeta
from collections.abc import Callable
from copy import deepcopy
from sys import maxsize
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from splitcore._quantized import Format
from splitcore._transformers import old_pickles
from splitcore._transformers.quantized_buffer import QuantizedBuffer
from splitcore._transformers.token_buffer import CacheError, TokenBuffer


class _StandIn(ABCMeta):
    """A metaclass that makes a layer's class compare equal to the stock class that it replaces.

    Some models, such as Dory, refuse a layer unless `type(layer) in (DynamicLayer, ...)`.
    """

    stock_class: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.stock_class

    __hash__ = ABCMeta.__hash__


class Layer(DynamicLayer, metaclass=_StandIn):
    """A layer that keeps every token, in its own dtype or quantised to `format`."""

    stock_class: type = DynamicLayer

    def __init__(self, format: Format | None = None, **stock_arguments: Any) -> None:
        self._keys: TokenBuffer | QuantizedBuffer
        self._values: TokenBuffer | QuantizedBuffer
        if format is None:
            self._keys, self._values = TokenBuffer(), TokenBuffer()
        else:
            self._keys = QuantizedBuffer(format, keeps_large_columns=True)
            self._values = QuantizedBuffer(format, keeps_large_columns=False)
        super().__init__(**stock_arguments)  # type: ignore[no-untyped-call]

    @property
    def keys(self) -> Tensor | None:
        return self._keys.read()

    @keys.setter
    def keys(self, tokens: Tensor | None) -> None:
        self._keys.assign(tokens)

    @property
    def values(self) -> Tensor | None:
        return self._values.read()

    @values.setter
    def values(self, tokens: Tensor | None) -> None:
        self._values.assign(tokens)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return self._append(key_states, value_states, maxsize)

    def _append(self, keys: Tensor, values: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """Appends keys and values, and returns the newest `limit` tokens of each.

        If the values are refused, the new keys are removed again, so that both keep the same
        length.
        """
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        all_keys = self._keys.append(keys, limit)
        try:
            return all_keys, self._values.append(values, limit)
        except (TypeError, ValueError):
            self._keys.drop(0, keys.shape[-2])
            raise

    def get_seq_length(self) -> int:
        return len(self._keys) if self.is_initialized else 0

    def crop(self, tokens_to_remove: int) -> None:
        count = _count_to_remove(tokens_to_remove)
        for tokens in self._keys, self._values:
            tokens.drop(0, min(count, len(tokens)))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.get_seq_length():
            rows = torch.arange(len(beam_idx), device=beam_idx.device)
            moved = (beam_idx != rows).nonzero()[:, 0]
            sources = beam_idx[moved]
            self._keys.reorder(beam_idx, moved, sources)
            self._values.reorder(beam_idx, moved, sources)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._select(lambda tokens: tokens[indices, ...])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(lambda tokens: tokens.repeat_interleave(repeats, dim=0))

    def _select(self, pick_rows: Callable[[Tensor], Tensor]) -> None:
        if self.get_seq_length():
            self._keys.select(pick_rows)
            self._values.select(pick_rows)

    def __copy__(self) -> "Layer":
        """Copies the buffers too. As with a stock layer, updates must not change a shallow copy."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _keys=deepcopy(self._keys), _values=deepcopy(self._values))
        return copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old_pickles.is_old(state):
            self.__class__ = WindowLayer if state["is_sliding"] else Layer
            old_pickles.restore(self, state)
        else:
            vars(self).update(state)


class WindowLayer(Layer, DynamicSlidingWindowLayer):
    """A sliding-window layer, which keeps only the tokens that the next token can see.

    While `record_past` is set, it also keeps the older tokens, until `crop` is called.
    """

    stock_class = DynamicSlidingWindowLayer

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        count, past = key_states.shape[-2], self.sliding_window - 1
        visible = self._append(key_states, value_states, past + count)
        self.cumulative_length += count
        if not self.record_past and (expired := len(self._keys) - past) > 0:
            self._keys.drop(expired, 0)
            self._values.drop(expired, 0)
        return visible

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        count = min(_count_to_remove(tokens_to_remove), self.cumulative_length)
        length = self.cumulative_length - count
        visible, remaining = min(length, self.sliding_window - 1), len(self._keys) - count
        if count and remaining < visible:
            raise CacheError(
                "crop needs tokens that have left the window; "
                "expected activate_past_recording() before they were added"
            )
        for tokens in self._keys, self._values:
            tokens.drop(max(remaining - visible, 0), min(count, len(tokens)))
        self.cumulative_length = length


def _count_to_remove(tokens_to_remove: int) -> int:
    """Returns n for `crop(-n)`, and refuses a positive argument."""
    if tokens_to_remove > 0:
        raise CacheError(f"crop was given {tokens_to_remove}; expected -n, to remove n tokens")
    return -int(tokens_to_remove)


# The name under which splitcore 0.1 pickled its quantised layers.
QuantizedLayer = Layer
