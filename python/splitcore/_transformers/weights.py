"""Tells whether a model wants the attention weights of a call, which only eager attention returns.

Models ask for the weights in several ways. Missing a request would go unnoticed, because they
accept None in place of the weights.
"""

import inspect
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from transformers.utils.output_capturing import _active_collector

from splitcore._transformers.graphs.marks import assume_constant_result

# BridgeTower puts the weights of these modules in its output, whether they were asked for or not.
_ALWAYS_WANTED = ("BridgeTowerSelfAttention", "BridgeTowerCrossAttention")

# The modules in training whose weights a hook collected in their latest forward pass.
_last_collected: WeakSet[torch.nn.Module] = WeakSet()


def weights_are_wanted(module: torch.nn.Module, options: dict[str, Any]) -> bool:
    """Whether this call must return weights. `options` are the keywords that `module` passed."""
    if options.get("output_attentions") or type(module).__name__ in _ALWAYS_WANTED:
        return True
    collected = _active_collector.get()  # Most models collect the weights with a hook.
    is_collected = collected is not None and "attentions" in "".join(collected)
    if _as_in_forward_pass(module, is_collected) if module.training else is_collected:
        return True
    module_class: type = type(module)
    return _takes_output_attentions(module_class) and _current_call_wants_weights(module)


def may_need_weights_without_keyword(module: torch.nn.Module) -> bool:
    """Whether a call of `module` may need weights although no keyword and no hook asks for them."""
    module_class: type = type(module)
    return module_class.__name__ in _ALWAYS_WANTED or _takes_output_attentions(module_class)


def weights_are_wanted_in_graph(module: torch.nn.Module, options: dict[str, Any]) -> bool | None:
    """Like `weights_are_wanted`, while a graph is traced. Returns None if that cannot be known."""
    if options.get("output_attentions") or type(module).__name__ in _ALWAYS_WANTED:
        return True
    collected = _active_collector.get()
    if collected is not None:
        return "attentions" in "".join(collected)
    # A traced call has no stack frames in which to look for the module's own argument.
    may_hide_request = "output_attentions" not in options and _may_hide_request(type(module))
    return None if may_hide_request else False


@assume_constant_result
def _may_hide_request(module_class: type) -> bool:
    return _takes_output_attentions(module_class)


def _as_in_forward_pass(module: torch.nn.Module, is_collected: bool) -> bool:
    """Records `is_collected` in a forward pass, and returns that record during a backward pass.

    Activation checkpointing runs a layer again in the backward pass, when nothing is collecting.
    That run must take the same path as the first.
    """
    if torch._C._current_graph_task_id() != -1:
        return is_collected or module in _last_collected
    if is_collected:
        _last_collected.add(module)
    else:
        _last_collected.discard(module)
    return is_collected


@cache
def _takes_output_attentions(module_class: Any) -> bool:
    """Whether `forward` has an `output_attentions` parameter.

    Some modules, such as Falcon's, take it and do not pass it on to the attention function.
    """
    return "output_attentions" in inspect.signature(module_class.forward).parameters


def _current_call_wants_weights(module: torch.nn.Module) -> bool:
    """Reads `output_attentions` from the stack frame of the module's running call."""
    frame = inspect.currentframe()
    while frame is not None:
        if "output_attentions" in frame.f_code.co_varnames and frame.f_locals.get("self") is module:
            return bool(frame.f_locals.get("output_attentions"))
        frame = frame.f_back
    return False
