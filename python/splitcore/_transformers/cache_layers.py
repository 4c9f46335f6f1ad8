"""The layers of `Cache`: transformers' dynamic layers, with their tokens in our buffers."""

from abc import ABCMeta
from collections.abc import Callable
from copy import deepcopy
from sys import maxsize
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from splitcore._graphs import outside_graphs
from splitcore._quantized import Format
from splitcore._transformers import old_pickles
from splitcore._transformers.graphs.cache import Link, append_in_graph
from splitcore._transformers.graphs.context import is_for_export
from splitcore._transformers.quantized_buffer import QuantizedBuffer
from splitcore._transformers.token_buffer import CacheError, TokenBuffer


class _EqualToStock(ABCMeta):
    """A metaclass that makes a layer's class compare equal to the stock class that it replaces.

    Some models, such as Dory, refuse a layer unless `type(layer) in (DynamicLayer, ...)`.

    Dynamo then takes our class for the stock one, and a stock method's `super()` calls that method
    again without end. So such methods run outside graphs, or are bypassed there.
    """

    stock_class: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.stock_class

    __hash__ = ABCMeta.__hash__


class Layer(DynamicLayer, metaclass=_EqualToStock):
    """A layer that keeps every token, in its own dtype or quantised to `format`."""

    stock_class: type = DynamicLayer
    # Whether Dynamo has traced the buffers since they last changed outside a graph. It makes its
    # own changes to them after the graph has run, and those would undo an append through the link.
    _buffers_are_traced = False

    def __init__(self, format: Format | None = None, **stock_arguments: Any) -> None:
        self._keys: TokenBuffer | QuantizedBuffer
        self._values: TokenBuffer | QuantizedBuffer
        if format is None:
            self._keys, self._values = TokenBuffer(), TokenBuffer()
        else:
            self._keys = QuantizedBuffer(format, keeps_large_columns=True)
            self._values = QuantizedBuffer(format, keeps_large_columns=False)
        # A layer that is made inside a graph has no link, and is traced as a stock layer is.
        self._link = None if is_dynamo_compiling() else Link(self)
        # The sequence's length as a graph sees it, and as it was when the buffers last changed.
        # While Dynamo traces, an append through the link raises only the first.
        self._length = self._stored_length = 0
        super().__init__(**stock_arguments)  # type: ignore[no-untyped-call]

    @property
    def keys(self) -> Tensor | None:
        self._prepare_use()
        return self._keys.read()

    @keys.setter
    def keys(self, tokens: Tensor | None) -> None:
        self._prepare_change()
        self._keys.assign(tokens)
        self._note_length()

    @property
    def values(self) -> Tensor | None:
        self._prepare_use()
        return self._values.read()

    @values.setter
    def values(self, tokens: Tensor | None) -> None:
        self._prepare_change()
        self._values.assign(tokens)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if is_dynamo_compiling():
            if (
                self._link is not None
                and not self._buffers_are_traced
                and _can_use_link(key_states)
            ):
                return self._append_through(self._link, key_states, value_states)
            self._prepare_use()
        return self.append(key_states, value_states)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Does the work of `update` on the buffers."""
        k, v = self._keys, self._values
        if type(k) is TokenBuffer and type(v) is TokenBuffer and not is_dynamo_compiling():
            if self._link is not None:
                self._link.tokens = None
            if (tokens := k.append_one_beside(v, keys, values)) is not None:
                self._length = self._stored_length = self._stored_length + 1
                return tokens
        tokens = self._append(keys, values, maxsize)
        self._note_length()
        return tokens

    def _append_through(self, link: Link, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Traces an update as an operator that calls `append`, and keeps Dynamo's lengths right."""
        visible, _ = self.get_mask_sizes(keys.shape[-2])
        all_keys, all_values = append_in_graph(link.tensor, keys, values, visible)
        self._length += keys.shape[-2]
        self.is_initialized, self.device = True, keys.device
        return all_keys, all_values

    def _prepare_use(self) -> None:
        """Lets Dynamo trace the buffers. A graph that has appended through the link ends first."""
        if not is_dynamo_compiling():
            return
        if self._length != self._stored_length:
            torch._dynamo.graph_break(msg="a graph appended to splitcore's Cache, and then used it")
        self._buffers_are_traced = True

    def _prepare_change(self) -> None:
        self._prepare_use()
        if self._link is not None and not is_dynamo_compiling():
            self._link.tokens = None  # These views would keep the buffers from being written.
            self._buffers_are_traced = False

    def _note_length(self) -> None:
        self._length = self._stored_length = len(self._keys)

    def _append(self, keys: Tensor, values: Tensor, limit: int) -> tuple[Tensor, Tensor]:
        """Appends keys and values, and returns the newest `limit` tokens of each.

        If the values are refused, the new keys are removed again, so that both keep the same
        length.
        """
        self._prepare_change()
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        all_keys = self._keys.append(keys, limit)
        try:
            return all_keys, self._values.append(values, limit)
        except (TypeError, ValueError):
            self._keys.drop(0, keys.shape[-2])
            raise

    def get_seq_length(self) -> int:
        if is_dynamo_compiling():
            return self._length
        return len(self._keys) if self.is_initialized else 0

    @outside_graphs  # See `_EqualToStock`.
    def reset(self) -> None:
        super().reset()
        self._note_length()

    def crop(self, tokens_to_remove: int) -> None:
        self._prepare_change()
        count = _count_to_remove(tokens_to_remove)
        for tokens in self._keys, self._values:
            tokens.drop(0, min(count, len(tokens)))
        self._note_length()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._prepare_change()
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
        self._prepare_change()
        if self.get_seq_length():
            self._keys.select(pick_rows)
            self._values.select(pick_rows)

    def __copy__(self) -> "Layer":
        """Copies the buffers too. As with a stock layer, updates must not change a shallow copy."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), _keys=deepcopy(self._keys), _values=deepcopy(self._values))
        copy._link = Link(copy)
        return copy

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_link"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if old_pickles.is_old(state):
            self.__class__ = WindowLayer if state["is_sliding"] else Layer
            old_pickles.restore(self, state)
        else:
            vars(self).update(state, _link=Link(self))
        self._note_length()


class WindowLayer(Layer, DynamicSlidingWindowLayer):
    """A sliding-window layer, which keeps only the tokens that the next token can see.

    While `record_past` is set, it also keeps the older tokens, until `crop` is called.
    """

    stock_class = DynamicSlidingWindowLayer
    cumulative_length = 0  # The stock constructor sets the keys before it sets this.

    @outside_graphs  # See `_EqualToStock`.
    def __init__(self, format: Format | None = None, **stock_arguments: Any) -> None:
        super().__init__(format, **stock_arguments)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        # See `_EqualToStock`. The stock window layer adds only the move of a tensor of its size.
        stock = DynamicLayer if is_dynamo_compiling() else DynamicSlidingWindowLayer
        stock.lazy_initialization(self, key_states, value_states)

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        count, past = keys.shape[-2], self.sliding_window - 1
        visible = self._append(keys, values, past + count)
        self.cumulative_length += count
        if not self.record_past and (expired := len(self._keys) - past) > 0:
            self._keys.drop(expired, 0)
            self._values.drop(expired, 0)
        self._note_length()
        return visible

    def _append_through(self, link: Link, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        visible = super()._append_through(link, keys, values)
        self._length = self.cumulative_length = self.cumulative_length + keys.shape[-2]
        return visible

    def _note_length(self) -> None:
        self._length = self._stored_length = self.cumulative_length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Returns the stock result with no branch, so that a full window needs no new graph."""
        kept = min(self.cumulative_length, self.sliding_window - 1)
        return kept + query_length, self.cumulative_length - kept

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def crop(self, tokens_to_remove: int) -> None:
        self._prepare_change()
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
        self._note_length()


def _can_use_link(keys: Tensor) -> bool:
    """Whether the graph that Dynamo is tracing may append these keys through a layer's link.

    Autograd cannot follow a link, and an exported program runs without the layer.
    """
    return keys.is_cpu and not (torch.is_grad_enabled() or is_for_export())


def _count_to_remove(tokens_to_remove: int) -> int:
    """Returns n for `crop(-n)`, and refuses a positive argument."""
    if tokens_to_remove > 0:
        raise CacheError(f"crop was given {tokens_to_remove}; expected -n, to remove n tokens")
    return -int(tokens_to_remove)


# The name under which splitcore 0.1 pickled its quantised layers.
QuantizedLayer = Layer
