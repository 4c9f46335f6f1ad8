"""Lets a compiled graph append to a layer of `Cache` in place.

Dynamo cannot follow the layer's buffers. Whether they may be written, when they grow, and which
channels stay unrounded all depend on things that it cannot see. So the graph holds only a link to
the layer, and our operators follow that link each time the graph runs.
"""

from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from splitcore._torch.define import define
from splitcore._transformers.graphs.marks import allow_in_graph
from splitcore._transformers.graphs.origins import note_origin, origin_if_edited
from splitcore._transformers.lazy import dense_form

_links: WeakValueDictionary[int, "Link"] = WeakValueDictionary()
_numbers = count()


class Link:
    """Lets an operator find a layer.

    Attributes:
        tensor: what a graph takes as an input: the link's number, and how often a graph has
            appended. Each append writes it, which tells the compiler to keep that operator.
        tokens: the keys and values that the latest append returned, for attention to read.
    """

    def __init__(self, layer: Any) -> None:
        number = next(_numbers)
        with torch.inference_mode(False):
            self.tensor = torch.tensor([number, 0], device="cpu")
        self.layer = ref(layer)
        self.appends = 0
        self.tokens: tuple[Tensor, Tensor] | None = None
        _links[number] = self


class CachedTokens(NamedTuple):
    """The origin of a copy of a layer's keys or values."""

    link: Tensor
    part: int  # 0 for the keys, and 1 for the values.
    new: Tensor  # The tokens that were just appended, which have the same dtype and width.


@allow_in_graph
def append_in_graph(link: Tensor, keys: Tensor, values: Tensor, length: int) -> tuple[Tensor, ...]:
    """Appends to a layer, and returns copies of the `length` tokens that attention must see.

    The compiler leaves the copies out if only our attention uses them: see origins.py.
    """
    _append(link, keys, values)
    with torch.inference_mode(False):
        return tuple(
            note_origin(_copy(link, part, new, length), CachedTokens(link, part, new), link)
            for part, new in enumerate((keys, values))
        )


def store_edits(keys: Tensor, values: Tensor) -> None:
    """Writes back any copy that the model has edited, as an edit of a layer's own view would be."""
    for origin, tokens in [(origin_if_edited(x), x) for x in (keys, values)]:
        if isinstance(origin, CachedTokens):
            _overwrite(origin.link, origin.part, tokens)


def linked_tokens(link: Tensor, key_dtype: torch.dtype, value_dtype: torch.dtype) -> list[Tensor]:
    """Returns the keys and values from the append that last wrote `link`."""
    number, appends = link.tolist()
    found = _links[number]
    if found.tokens is None or found.appends != appends:
        raise RuntimeError(
            "a compiled graph read a layer of the cache after that layer's next update; expected "
            "one update of each layer in a graph"
        )
    pairs = zip(found.tokens, (key_dtype, value_dtype), strict=True)
    return [tokens if tokens.dtype is dtype else tokens.to(dtype) for tokens, dtype in pairs]


def _run_append(link: Tensor, keys: Tensor, values: Tensor) -> None:
    state = link.numpy()
    found = _links[state[0]]
    layer: Any = found.layer()
    found.tokens = layer.append(keys, values)
    state[1] = found.appends = found.appends + 1


def _run_copy(link: Tensor, part: int, new: Tensor, length: int) -> Tensor:
    """Copies `length` tokens. The other arguments are the fields of `CachedTokens`."""
    tokens = dense_form(linked_tokens(link, new.dtype, new.dtype)[part])
    return _allocate_copy(link, part, new, length).copy_(tokens)


def _run_overwrite(link: Tensor, part: int, tokens: Tensor) -> None:
    linked_tokens(link, tokens.dtype, tokens.dtype)[part].copy_(tokens)


def _allocate_copy(link: Tensor, part: int, new: Tensor, length: int) -> Tensor:
    return new.new_empty((*new.shape[:-2], length, new.shape[-1]))


_append = define(
    "_cache_append(Tensor(a!) link, Tensor keys, Tensor values) -> ()", _run_append, lambda *_: None
)
_overwrite = define(
    "_cache_overwrite(Tensor(a!) link, int part, Tensor tokens) -> ()",
    _run_overwrite,
    lambda *_: None,
)
_copy = define(
    "_cache_copy(Tensor link, int part, Tensor new, SymInt length) -> Tensor",
    _run_copy,
    _allocate_copy,
)
