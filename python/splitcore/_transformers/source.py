"""Learns from a model's bytecode how it does attention.

transformers does not record which modules use its registry of attention functions, or which eager
function each would call. The bytecode shows both, even for a model whose code comes from the Hub.
"""

import dis
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from transformers import PreTrainedModel


def uses_registry(module_class: type) -> bool:
    """Whether the class looks its attention function up by name, and so can call splitcore."""
    return bool(_functions_using_registry(module_class))


def find_eager_function(module_class: type) -> Callable[..., Any] | None:
    """Returns the function that the class calls under "eager", or None if none is found.

    That is a global with "eager" in its name, in the function that looks attention up in the
    registry.
    """
    for function in _functions_using_registry(module_class):
        for name in function.__code__.co_names:
            found = function.__globals__.get(name)
            if "eager" in name and callable(found):
                return found  # type: ignore[no-any-return]
    return None


@cache
def has_branch_for_eager_and_sdpa(module_class: type) -> bool:
    """Whether the class's constants show a test such as `name in ("eager", "sdpa")`."""
    functions = _functions_of(module_class)
    return any(("eager", "sdpa") in function.__code__.co_consts for function in functions)


@cache
def keywords_read_by(function: Callable[..., Any]) -> frozenset[str]:
    """Returns the names of the keywords that the function may read.

    These are the parameters that it uses, and all its string constants, since it may look any of
    them up in `**kwargs`.
    """
    code = _code_of(function)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    used = set(code.co_cellvars)
    for op in dis.get_instructions(code):
        if "LOAD_FAST" in op.opname:  # From Python 3.13, one instruction may load two variables.
            used.update(op.argval if isinstance(op.argval, tuple) else [op.argval])
    strings = {constant for constant in code.co_consts if isinstance(constant, str)}
    return frozenset(used.intersection(parameters) | strings)


def attributes_read_by(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the attributes and globals that the function uses."""
    return _code_of(function).co_names


def _code_of(function: Callable[..., Any]) -> CodeType:
    """Returns the undecorated function's code, or empty code if it has none, like a `partial`."""
    return getattr(inspect.unwrap(function), "__code__", (lambda: None).__code__)


@cache
def _functions_using_registry(module_class: type) -> list[FunctionType]:
    return [function for function in _functions_of(module_class) if _looks_up_attention(function)]


def _looks_up_attention(function: FunctionType) -> bool:
    names = function.__code__.co_names
    return "get_interface" in names or "ALL_ATTENTION_FUNCTIONS" in names


def _functions_of(module_class: type) -> Iterator[FunctionType]:
    """Yields the class's methods, subclass before base, and the global functions that they name."""
    for base in module_class.__mro__:
        if base in PreTrainedModel.__mro__:  # These bases use the registry only to check a name.
            continue
        for method in _plain_functions(vars(base).values()):
            yield method
            yield from _plain_functions(map(method.__globals__.get, method.__code__.co_names))


def _plain_functions(values: Any) -> list[FunctionType]:
    """The functions among `values`, without their decorators."""
    functions = (inspect.unwrap(value) for value in values if isinstance(value, FunctionType))
    return [function for function in functions if isinstance(function, FunctionType)]
