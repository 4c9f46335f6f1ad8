"""Keeps functions that read a tensor's memory out of `torch.compile`'s graphs.

Dynamo would otherwise compile the Python around each native call piece by piece, which is slow.
On some versions of PyTorch it also gives wrong results.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Two of PyTorch's functions, cached once Dynamo is loaded. Looking them up would slow a small call.
_is_dynamo_compiling: Any = None
_set_frame_hook: Any = None


def outside_graphs(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Makes `function` run as plain Python under `torch.compile`, with a graph break at each call.

    `torch.compiler.disable` does the same, but is slow to import and to call.
    """

    @wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        global _is_dynamo_compiling, _set_frame_hook
        frame_hook = None
        try:
            if _set_frame_hook is None:
                if "torch._dynamo" not in sys.modules:
                    return function(*arguments, **options)
                torch = sys.modules["torch"]
                _is_dynamo_compiling = torch.compiler.is_dynamo_compiling
                _set_frame_hook = torch._C._dynamo.eval_frame.set_eval_frame
            # The break is inside the `try` on purpose. Dynamo cannot resume there, so it gives up
            # compiling this function, and the lines below run as plain Python.
            if _is_dynamo_compiling():
                sys.modules["torch._dynamo"].graph_break()
            frame_hook = _set_frame_hook(None)
            return function(*arguments, **options)
        finally:
            if frame_hook is not None:
                _set_frame_hook(frame_hook)

    return call
