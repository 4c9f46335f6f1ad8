"""Runs eager.py's analysis of a module while a graph is traced.

Dynamo cannot trace that analysis, so it runs as plain Python, and its result becomes a constant.
It gets a stand-in for the module. Given the module itself, Dynamo would tie the graph to that one
object, and a model whose layers are compiled one by one would need a graph for each.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from splitcore._transformers import eager as analysis
from splitcore._transformers import source
from splitcore._transformers.graphs.marks import assume_constant_result

_Items = tuple[tuple[str, Any], ...]  # A dictionary in a form that Dynamo takes as a constant.
# These stand for values that are not constants.
_MISSING, _SINKS, _OTHER = "missing", "the call's sinks", "other"

_functions = ModuleType("eager_functions")


@assume_constant_result
def eager_of_class(module_class: type) -> analysis.Eager:
    return analysis.describe(module_class)


def eager_function_of(module_class: type) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """Returns `eager_of_class(module_class).function` in a form that Dynamo can call.

    Dynamo guards on where it found a function, and a constant has no such place.
    """
    return getattr(_functions, _publish_function(module_class))  # type: ignore[no-any-return]


@assume_constant_result
def _publish_function(module_class: type) -> str:
    function = analysis.describe(module_class).function
    name = f"function_{id(function)}"
    setattr(_functions, name, function)
    return name


def computes_usual_attention(
    module: torch.nn.Module,
    operands: tuple[Tensor, Tensor, Tensor],
    has_mask: bool,
    options: dict[str, Any],
) -> bool:
    """Does what the function of the same name in eager.py does."""
    sinks = options.get("s_aux")
    names = _attribute_names(type(module))
    attributes = [(name, _constant(getattr(module, name, _MISSING), sinks)) for name in names]
    given = [
        (name, _constant(x, sinks))
        for name, x in options.items()
        if name in analysis.SERVED_KEYWORDS
    ]
    sizes = [(guard_scalar(x.shape[1]), guard_scalar(x.shape[3])) for x in operands]
    return _try(type(module), tuple(attributes), tuple(sizes), has_mask, tuple(given))


def _constant(value: Any, sinks: Tensor | None) -> Any:
    if isinstance(value, Tensor):
        return _SINKS if value is sinks else _OTHER
    if value is None or isinstance(value, bool | str):
        return value
    return guard_scalar(value) if isinstance(value, int | float) else _OTHER


@assume_constant_result
def _attribute_names(module_class: type) -> tuple[str, ...]:
    """The attributes of a module that its eager function may read."""
    function = analysis.describe(module_class).function
    names = {*source.attributes_read_by(function), *source.keywords_read_by(function), "training"}
    return tuple(sorted(name for name in names if name.isidentifier()))


@assume_constant_result
def _try(*arguments: Any) -> bool:
    # The trial needs real tensors, and a new thread has none of the tracer's modes.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_try_on_stand_in, *arguments).result()


@cache
def _try_on_stand_in(
    module_class: type,
    attributes: _Items,
    sizes: tuple[tuple[int, int], ...],
    has_mask: bool,
    options: _Items,
) -> bool:
    """`sizes` has the number of heads and the width of the query, the key and the value."""
    query, key, value = (torch.empty(1, heads, 0, width, device="cpu") for heads, width in sizes)
    sinks = torch.linspace(-1, 1, query.shape[1], dtype=torch.float32, device="cpu")

    def restored(items: _Items) -> dict[str, Any]:
        return {name: sinks if each == _SINKS else each for name, each in items}

    module: Any = _StandIn(restored(attributes))
    return analysis.computes_usual_attention(
        analysis.describe(module_class), module, (query, key, value), has_mask, restored(options)
    )


class _StandIn:
    """A module's attributes. Reading one that was not recorded fails the trial."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes = attributes

    def __getattr__(self, name: str) -> Any:
        if self._attributes[name] is _MISSING:
            raise AttributeError(name)
        return self._attributes[name]
