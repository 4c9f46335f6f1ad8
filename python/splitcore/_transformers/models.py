"""Prepares each model that selects "splitcore", and warns if the model will never call it.

transformers accepts a registered name for every model, including those that will never call our
function. It has no hook for the moment when a model's attention is chosen, so `install` wraps
`post_init` and `set_attn_implementation`. It also makes a checkpointed layer's second run choose
between our kernel and eager attention as its first run did.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from transformers import PreTrainedModel

from splitcore._torch.checkpointing import watch_checkpoints
from splitcore._transformers import source
from splitcore._transformers.selection import keep_selection_in_mask
from splitcore._transformers.variants import variants

_warned_about: WeakSet[PreTrainedModel] = WeakSet()


@cache
def install() -> None:
    watch_checkpoints()
    finish_building: Callable[[PreTrainedModel], None] = PreTrainedModel.post_init
    switch_attention = PreTrainedModel.set_attn_implementation

    @wraps(finish_building)
    def post_init(self: PreTrainedModel) -> None:
        finish_building(self)
        if any(_name_in(module) in variants for module in self.modules()):
            _adapt(self)
            if not _is_being_built_into_another(self):
                _warn_if_never_called(self)

    @wraps(switch_attention)
    def set_attn_implementation(
        self: PreTrainedModel, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> None:
        switch_attention(self, attn_implementation, *args, **kwargs)
        _adapt(self)
        if _asks_for_us(attn_implementation):
            _warn_if_never_called(self)

    PreTrainedModel.post_init = post_init  # type: ignore[method-assign]
    PreTrainedModel.set_attn_implementation = set_attn_implementation  # type: ignore[method-assign]


def _adapt(model: PreTrainedModel) -> None:
    for module in model.modules():
        keep_selection_in_mask(module)


def _name_in(module: torch.nn.Module) -> str | None:
    """The attention implementation in the module's configuration, if it has one."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None)


def _asks_for_us(request: Any) -> bool:
    """Whether `request` names splitcore. It is a name, or a dictionary of requests by sub-model."""
    if isinstance(request, dict):
        return any(map(_asks_for_us, request.values()))
    return request in variants


def _is_being_built_into_another(model: PreTrainedModel) -> bool:
    """Whether another model's constructor is on the call stack, so that `model` is a sub-model.

    A sub-model gets no warning, because another part of the whole model may call splitcore.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__":
            builder = frame.f_locals.get("self")
            if isinstance(builder, PreTrainedModel) and builder is not model:
                return True
        frame = frame.f_back
    return False


def _warn_if_never_called(model: PreTrainedModel) -> None:
    if model in _warned_about or any(map(_can_call_us, model.modules())):
        return
    _warned_about.add(model)
    warnings.warn(
        f"{type(model).__name__} will never call splitcore: none of its layers looks up "
        "its attn_implementation in transformers' registry, so the model runs its own code at its "
        "usual speed",
        stacklevel=3,
    )


def _can_call_us(module: torch.nn.Module) -> bool:
    return source.uses_registry(type(module)) and _name_in(module) in (*variants, None)
