"""Learns from a model's bytecode how it does attention.

transformers does not record which modules use its registry of attention functions, or which eager
function each of them would call. Their code says both, for a model from the Hub as well.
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
    """The function that the class calls under "eager", which it names beside the look-up."""
    for function in _functions_using_registry(module_class):
        for name in function.__code__.co_names:
            found = function.__globals__.get(name)
            if "eager" in name and callable(found):
                return found  # type: ignore[no-any-return]
    return None


@cache
def has_branch_for_eager_and_sdpa(module_class: type) -> bool:
    """Whether the class tests if its implementation's name is one of "eager" and "sdpa"."""
    functions = _functions_of(module_class)
    return any(("eager", "sdpa") in function.__code__.co_consts for function in functions)


@cache
def keywords_read_by(function: Callable[..., Any]) -> frozenset[str]:
    """The parameters that the function uses, and the strings that it may look up in `**kwargs`."""
    code = _code_of(function)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    used = set(code.co_cellvars)
    for step in dis.get_instructions(code):
        if "LOAD_FAST" in step.opname:  # From Python 3.13, one instruction may load two variables.
            used.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    strings = {constant for constant in code.co_consts if isinstance(constant, str)}
    return frozenset(used.intersection(parameters) | strings)


def attributes_read_by(function: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the attributes and globals that the function uses."""
    return _code_of(function).co_names


def _code_of(function: Callable[..., Any]) -> CodeType:
    """A callable that has no code, such as a `partial`, counts as an empty function."""
    return getattr(inspect.unwrap(function), "__code__", (lambda: None).__code__)


@cache
def _functions_using_registry(module_class: type) -> list[FunctionType]:
    return [function for function in _functions_of(module_class) if _looks_up_attention(function)]


def _looks_up_attention(function: FunctionType) -> bool:
    names = function.__code__.co_names
    return "get_interface" in names or "ALL_ATTENTION_FUNCTIONS" in names


def _functions_of(module_class: type) -> Iterator[FunctionType]:
    """The class's methods, nearest class first, and the global functions that they name."""
    for base in module_class.__mro__:
        if base in PreTrainedModel.__mro__:  # These use the registry only to check a name.
            continue
        for method in _plain_functions(vars(base).values()):
            yield method
            yield from _plain_functions(map(method.__globals__.get, method.__code__.co_names))


def _plain_functions(values: Any) -> list[FunctionType]:
    """The functions among `values`, without their decorators."""
    functions = (inspect.unwrap(value) for value in values if isinstance(value, FunctionType))
    return [function for function in functions if isinstance(function, FunctionType)]
