"""Decides, while a graph is traced, whether an attention call becomes our operator."""

from typing import Any

import torch
from torch import Tensor

from splitcore._native import MAX_HEADS, MAX_WIDTH
from splitcore._torch.autograd import draw_seed_tensor
from splitcore._transformers import calls
from splitcore._transformers.eager import Eager
from splitcore._transformers.fitness import DTYPES, scoring_of, unfit_arguments, with_one_dtype
from splitcore._transformers.graphs import context, trial
from splitcore._transformers.graphs.cache import CachedTokens, store_edits
from splitcore._transformers.graphs.marks import allow_in_graph, assume_constant_result
from splitcore._transformers.graphs.operator import Arguments, model_attention
from splitcore._transformers.graphs.origins import origin_of
from splitcore._transformers.lazy import LazyTensor
from splitcore._transformers.pattern import Pattern, additive_form
from splitcore._transformers.selection import with_selection
from splitcore._transformers.totals import dense_with_totals, totals_in
from splitcore._transformers.variants import Variant
from splitcore._transformers.weights import weights_are_wanted_in_graph

# The reason for a call that only a graph cannot serve. If the graph may break, it runs outside.
_TRACING = "tracing"


def attend_in_graph(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    others: tuple[Any, ...],
    variant: Variant,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None] | None:
    """Traces the call as our operator, or as the eager function. Returns what either would.

    Returns None if the call must run outside the graph.
    """
    # A lazy mask from outside the graph comes in as its pattern, and is dense only if it must be.
    pattern: Pattern | None = None
    if isinstance(mask, LazyTensor):
        pattern, mask = (mask.compact.pattern, None) if mask.dense is None else (None, mask.dense)
        if pattern is None and mask is None:
            return None
    has_mask = pattern is not None or mask is not None
    # The other calls that a graph cannot hold: lazy tokens, a step of `generate_batch`, and a call
    # that `refuse_dropped_mask` may refuse.
    if isinstance(key, LazyTensor) or isinstance(value, LazyTensor) or "read_index" in options:
        return None
    if not has_mask and "block_indices" in options:
        return None

    eager, operands = trial.eager_of_class(type(module)), with_one_dtype(query, key, value)
    reason = "arguments" if others else _unfit_call(eager, variant, module, operands, mask, options)
    if reason is None and not trial.computes_usual_attention(module, operands, has_mask, options):
        reason = "own formula"
    if reason == _TRACING and context.may_break():
        return None
    if pattern is not None and (reason is not None or eager.gives_indices_in_place_of_mask):
        shape = key.shape[0], 1, query.shape[2], key.shape[2]
        mask = pattern.additive(shape, query.dtype, query.device)
        pattern = None
    if eager.gives_indices_in_place_of_mask:
        mask = with_selection(module, query, key.shape[2], mask, options)
    totals = totals_in(options, module, query, key)

    if reason is None:
        scoring = scoring_of(eager, variant, module.training, options)
        out = _record(
            operands[0],
            key,
            value,
            mask=mask,
            bias=options.get("position_bias") if eager.applies_position_bias else None,
            q_totals=totals[0] if totals else None,
            k_totals=totals[1] if totals else None,
            is_training=module.training,
            seed=draw_seed_tensor() if "dropout" in scoring else None,
            **scoring,
            **({} if pattern is None else pattern._asdict()),
        )
        return out, None
    if totals:
        mask = dense_with_totals(mask, totals[0], query, key)
    if mask is not None and mask.dtype is torch.bool:
        mask = additive_form(mask, query.dtype)
    _count_passed_on(reason)
    function = trial.eager_function_of(type(module))
    return function(module, query, key, value, mask, *others, **options)


def _unfit_call(
    eager: Eager,
    variant: Variant,
    module: torch.nn.Module,
    operands: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    options: dict[str, Any],
) -> str | None:
    """Returns the reason why the operator cannot serve this call, or None if there is none.

    A graph cannot fall back when C++ refuses a call, so the dtypes and shapes are checked here.
    """
    query, key, value = operands
    # The operator reads lengths on the host, which a replayed CUDA graph would not do again.
    if not (query.is_cpu and context.can_record()):
        return _TRACING
    if not _are_plain(type(query), type(key), type(value)):
        return "tensor subclass"
    wants_weights = weights_are_wanted_in_graph(module, options)
    if wants_weights is not False:
        return "output_attentions" if wants_weights else _TRACING
    if isinstance(options.get("scaling"), Tensor) or isinstance(options.get("softcap"), Tensor):
        return _TRACING
    if reason := unfit_arguments(eager, variant, module.training, (*operands, mask), options):
        return reason
    if not (query.dtype in DTYPES and query.dtype is key.dtype is value.dtype):
        return "dtype"
    for added in mask, options.get("position_bias"), options.get("s_aux"):
        if added is not None and added.dtype not in (torch.bool, torch.float32, query.dtype):
            return _TRACING
    return None if _shapes_fit(query, key, value) else "shape"


def _shapes_fit(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[:3] != value.shape[:3]:
        return False
    batch, heads, _, width = query.shape
    return (
        (batch == key.shape[0] or batch == 1)
        and 0 < key.shape[1] <= heads <= MAX_HEADS
        and heads % key.shape[1] == 0
        and 0 < width == key.shape[3] <= MAX_WIDTH
        and 0 < value.shape[3] <= MAX_WIDTH
    )


@assume_constant_result
def _are_plain(*tensor_types: type) -> bool:
    """Whether these are PyTorch's own tensors, which include a tracer's stand-ins."""
    own = ("torch", "torch.nn.parameter", "torch._subclasses.fake_tensor")
    return all(each.__module__ in own for each in tensor_types)


@assume_constant_result
def _count_passed_on(reason: str) -> None:
    """Counts the call once, while it is traced."""
    calls[reason] += 1


@allow_in_graph
def _record(query: Tensor, key: Tensor, value: Tensor, /, **arguments: Any) -> Tensor:
    """Calls the operator, with the origins of the mask and of the cached tokens in their place."""
    pattern = origin_of(arguments["mask"])
    if isinstance(pattern, Pattern):
        arguments.update(pattern._asdict(), mask=None)
    store_edits(key, value)
    k, v = origin_of(key), origin_of(value)
    are_cached = isinstance(k, CachedTokens) and isinstance(v, CachedTokens)
    if are_cached and k.link is v.link and (k.part, v.part) == (0, 1):
        key, value, arguments["cache"] = k.new, v.new, k.link
    # Any cast for autocast comes last, because its result has no origin.
    key, value = key.to(query.dtype), value.to(query.dtype)
    return model_attention(*Arguments(query, key, value, **arguments))  # type: ignore[no-any-return]
