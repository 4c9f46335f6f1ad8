"""Two of Dynamo's decorators, with the types that PyTorch does not give them."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import compiler

_Function = TypeVar("_Function", bound=Callable[..., Any])


def assume_constant_result(function: _Function) -> _Function:
    """Makes Dynamo run the function while it traces, and treat the result as a constant."""
    return cast(_Function, compiler.assume_constant_result(function))


def allow_in_graph(function: _Function) -> _Function:
    """Makes Dynamo record a call of the function, whose body the compiler's next stage traces."""
    return cast(_Function, compiler.allow_in_graph(function))
