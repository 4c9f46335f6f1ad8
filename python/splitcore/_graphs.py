"""Keeps functions that read a tensor's memory out of `torch.compile`'s graphs.

Dynamo would otherwise compile the Python around each native call piece by piece, which is slow,
and on some versions of PyTorch wrong.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Does what `torch.compiler.disable` does, which is slow to import and to call."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        if "torch._dynamo" not in sys.modules:
            return function(*arguments, **options)
        torch = sys.modules["torch"]
        frame_hook = None
        try:
            # Dynamo cannot resume inside a `try`, so it leaves this whole function to Python.
            if torch.compiler.is_dynamo_compiling():
                torch._dynamo.graph_break()
            frame_hook = torch._C._dynamo.eval_frame.set_eval_frame(None)
            return function(*arguments, **options)
        finally:
            if frame_hook is not None:
                torch._C._dynamo.eval_frame.set_eval_frame(frame_hook)

    return call
