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
    """`torch.compiler.disable`, which is slow to import and to call, only for those who compile."""

    @wraps(function)
    def call(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        run = function
        if "torch._dynamo" in sys.modules and _is_in_compiled_code():
            run = sys.modules["torch"].compiler.disable(function)
        return run(*arguments, **options)

    return call


def _is_in_compiled_code() -> bool:
    """Whether Dynamo is tracing the caller, or would trace the functions that the caller calls."""
    torch = sys.modules["torch"]
    return bool(
        torch.compiler.is_dynamo_compiling()
        or torch._C._dynamo.eval_frame.get_eval_frame_callback()
    )
