"""Keeps functions that read a tensor's memory out of `torch.compile`'s graphs."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.compiler.disable`, which is slow to import and to call, only for those who compile."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        run = torch.compiler.disable(function) if torch.compiler.is_dynamo_compiling() else function
        return run(*arguments, **options)

    return call
