"""Finds the encoders in a model, and gives each a subclass whose `forward` skips the padding.

Hooks would not do, because peft and sentence-transformers call `forward` directly. A subclass also
stores nothing in the module, so copies, checkpoints and threads need no care.
"""

from collections.abc import Callable
from functools import cache, wraps
from inspect import signature
from typing import Any, TypeVar

from torch.nn import Module
from transformers import PreTrainedModel

from splitcore._transformers import NAME, registry
from splitcore._transformers.unpad import forwards
from splitcore._transformers.variants import variants

_Model = TypeVar("_Model", bound=Module)

# The modules of transformers that define the supported architectures, and their classes' prefixes.
_PREFIXES = {
    "transformers.models.bert.modeling_bert": "Bert",
    "transformers.models.roberta.modeling_roberta": "Roberta",
    "transformers.models.xlm_roberta.modeling_xlm_roberta": "XLMRoberta",
    "transformers.models.distilbert.modeling_distilbert": "DistilBert",
    "transformers.models.modernbert.modeling_modernbert": "ModernBert",
}
_EXPECTED = "a BERT, RoBERTa, XLM-RoBERTa, DistilBERT or ModernBERT model"
# What replaces the `forward` of a stock class, by the rest of the class's name. The other heads
# read only the first token, or the real ones, and stay as they are.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "Model": forwards.run_encoder,
    "ForMaskedLM": forwards.run_token_head,
    "ForPreTraining": forwards.run_token_head,
    "ForTokenClassification": forwards.run_token_head,
    "LMHeadModel": forwards.run_next_token_head,
    "ForCausalLM": forwards.run_next_token_head,
    "ForQuestionAnswering": forwards.run_span_head,
}


def unpad(model: _Model) -> _Model:
    """Changes every encoder in `model`, or raises and changes nothing."""
    if not isinstance(model, Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    modules = list(model.modules())
    for module in modules:
        _check(module)
    encoders: list[Any] = list(filter(_is_encoder, modules))
    if not encoders:
        raise ValueError(f"{type(model).__name__} holds no encoder; expected {_EXPECTED} in it")

    registry.ensure_default()
    for encoder in encoders:
        if encoder.config._attn_implementation not in variants:
            encoder.set_attn_implementation(NAME)
    for module in modules:
        if _needs_subclass(module):
            cls: type = type(module)
            module.__class__ = _subclass_of(cls)
        # A `Transformer` of sentence-transformers that was loaded on flash attention joins its
        # texts into one row, in a form that only flash attention reads.
        if getattr(module, "can_flatten_inputs", False):
            module.can_flatten_inputs = False  # type: ignore[assignment]
    return model


def _check(module: Module) -> None:
    """Raises if `module` rules out `unpad` for the model that holds it."""
    name, source = type(module).__name__, type(module).__module__
    if isinstance(module, PreTrainedModel):
        is_other_stock_model = source.startswith("transformers.") and source not in _PREFIXES
        if is_other_stock_model or not any(map(_is_encoder, module.modules())):
            raise ValueError(
                f"unpad does not support {name}, from {source}; expected {_EXPECTED} of "
                "transformers' own"
            )
    if _needs_subclass(module) and "forward" in vars(module):
        raise ValueError(
            f"this {name} has had its forward replaced, as accelerate does; expected its class's "
            "forward, so call unpad earlier"
        )
    expansion = getattr(module, "query_expansion", None)  # ColBERT, in sentence-transformers.
    if isinstance(expansion, dict) and not expansion.get("attend"):
        raise ValueError(
            "the model's query_expansion has attend=False, so it reads masked positions; expected "
            "a model that reads only real tokens"
        )


def _forward_for(cls: type) -> Callable[..., Any] | None:
    """Returns the entry of `_FORWARDS` for a stock class, and None for any other class."""
    prefix = _PREFIXES.get(cls.__module__)
    return _FORWARDS.get(cls.__name__.removeprefix(prefix)) if prefix else None


def _stock_class(cls: type) -> Any:
    """Returns the stock class in `_FORWARDS` that `cls` is or derives from, or None."""
    return next(filter(_forward_for, reversed(cls.__mro__)), None)


def _is_encoder(module: Module) -> bool:
    """Whether `module` is a supported encoder without a head, whose `forward` is known to us."""
    cls = getattr(type(module), "_padded_class", type(module))
    stock = _stock_class(cls)
    return bool(
        stock and _forward_for(stock) is forwards.run_encoder and cls.forward is stock.forward
    )


def _needs_subclass(module: Module) -> bool:
    return not hasattr(type(module), "_padded_class") and _stock_class(type(module)) is not None


@cache
def _subclass_of(cls: Any) -> type[Module]:
    """Returns the subclass that `unpad` gives to modules of class `cls`.

    It has the name and the module of `cls`. transformers saves that name with a checkpoint, and
    looks a model's properties up by it.
    """

    def reduce(self: Module, protocol: int) -> tuple[Any, ...]:
        return _new_module, (cls,), self.__getstate__()

    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(_padded_class=cls, __reduce_ex__=reduce)
    run = _forward_for(cls)
    if run is None:  # A user's subclass. Its `super().forward` must reach ours.
        return type(cls.__name__, (cls, _subclass_of(_stock_class(cls))), members)
    parameters = signature(cls.forward)

    @wraps(cls.forward)  # `Trainer` chooses its columns by the signature.
    def forward(*arguments: Any, **options: Any) -> Any:
        return run(forwards.Call(cls.forward, parameters, arguments, options))

    return type(cls.__name__, (cls,), {**members, "forward": forward})


def _new_module(cls: type) -> Module:
    """Returns an empty module for `pickle` or `copy` to fill. Pickles refer to it by this name."""
    registry.ensure_default()
    return object.__new__(_subclass_of(cls))
