"""Tells whether a model wants the attention weights of a call, which only eager attention has.

Models ask in several ways, and take None for the weights without complaint.
"""

import inspect
from functools import cache
from typing import Any

import torch
from transformers.utils.output_capturing import _active_collector

# BridgeTower puts the weights of these modules in its output, whether they were asked for or not.
_ALWAYS_WANTED = ("BridgeTowerSelfAttention", "BridgeTowerCrossAttention")


def weights_are_wanted(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    """`options` are the keywords that the module passed to the attention function."""
    if options.get("output_attentions") or type(module).__name__ in _ALWAYS_WANTED:
        return True
    collected = _active_collector.get()  # Most models collect the weights with a hook.
    if collected and "attentions" in "".join(collected):
        return True
    module_class: type = type(module)
    return _takes_request(module_class) and _request_given_to(module)


@cache
def _takes_request(module_class: Any) -> bool:
    """Whether `forward` has the parameter. Some, such as Falcon's, do not hand it on."""
    return "output_attentions" in inspect.signature(module_class.forward).parameters


def _request_given_to(module: torch.nn.Module) -> bool:
    """The value of `output_attentions` in the call of the module that is now running."""
    frame = inspect.currentframe()
    while frame is not None:
        if "output_attentions" in frame.f_code.co_varnames and frame.f_locals.get("self") is module:
            return bool(frame.f_locals.get("output_attentions"))
        frame = frame.f_back
    return False
