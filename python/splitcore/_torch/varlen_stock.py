"""PyTorch's own `varlen_attn`, whose parameters differ between its releases."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from torch.nn.attention import varlen as pytorch

from splitcore._torch.varlen import varlen_attn

stock: Callable[..., Any] = pytorch.varlen_attn

_OURS, _THEIRS = signature(varlen_attn).parameters, signature(stock).parameters
# Whether ours takes every call that PyTorch's does. If not, a patch would break working programs.
IS_REPLACEABLE = _THEIRS.keys() <= _OURS.keys()
# The defaults of our keywords that this PyTorch lacks.
_UNKNOWN = {name: ours.default for name, ours in _OURS.items() if name not in _THEIRS}


def call_stock(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """Calls PyTorch's function. A keyword that it lacks is left out if it has its default."""
    given = {
        name: value
        for name, value in keywords.items()
        if name not in _UNKNOWN or value is not _UNKNOWN[name]
    }
    return stock(*arguments, **given)
