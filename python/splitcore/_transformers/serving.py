"""Runs a model's attention call on the kernel, with the result and gradients of eager attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._attention import attention
from splitcore._tensor_checks import any_requires_gradients
from splitcore._torch.autograd import drop_in_attention
from splitcore._transformers import empty_rows, paged
from splitcore._transformers.kernel_masks import read_mask
from splitcore._transformers.operands import (
    attend,
    attend_in_training,
    compact_pair,
    dense_pair,
    safe_to_save,
    with_copied_masks,
)


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scoring: dict[str, Any],
    is_training: bool,
    step: paged.Step | None = None,
) -> Tensor:
    """Returns attention's output, as [batch, queries, heads, width].

    Args:
        query, key, value: [batch, heads, tokens, width], with one dtype.
        mask, bias: the model's mask and its position bias.
        scoring: the keywords of `attention` that do not describe the mask.
        is_training: the mode of the module that makes the call.
        step: the sequences of `generate_batch`, which take the place of a mask.
    """
    has_gradients = torch.is_grad_enabled() and any_requires_gradients(
        query, key, value, mask, bias, scoring.get("sinks")
    )
    if has_gradients:
        key, value = safe_to_save(key), safe_to_save(value)
    needs_training_call = has_gradients or "dropout" in scoring

    if step is not None:
        kernel = drop_in_attention if needs_training_call else attention
        return _attend_varlen(kernel, step, query, key, value, **scoring)

    query_batch, heads, queries, _ = query.shape
    batch, _, keys, _ = key.shape
    if query_batch == 1 != batch:  # A model may use one set of learned queries for the whole batch.
        query = query.expand(batch, -1, -1, -1)
    # Reentrant checkpointing runs a layer without gradients, and again with them. Both runs must
    # treat the mask alike, so the module's mode counts too.
    trains = has_gradients or is_training
    keywords, empty, *_ = read_mask(mask, bias, (batch, 1, queries, keys), trains)
    if has_gradients:
        keywords = with_copied_masks(keywords)
    if needs_training_call:
        out = attend_in_training(query, key, value, **scoring, **keywords)
    else:
        out = attend(query, key, value, **scoring, **keywords)
        if empty is None:
            return out

    # Make empty rows match eager's. With sinks they already do: the sink has all the weight, so
    # both give 0.
    if empty is not None and scoring.get("sinks") is None:
        empty = empty.expand(batch, heads, queries)
        if has_gradients:
            operands = query, key, value
            return empty_rows.with_mean_value(out, empty, operands, keywords.get("bias"), scoring)
        empty_rows.fill_with_mean_value(out, empty, value)
    # Eager does not save its result, so a model or a hook may change it in place. Our backward pass
    # reads the result, so the model gets a copy.
    return out.clone() if has_gradients else out


def _attend_varlen(
    kernel: Callable[..., Any],
    step: paged.Step,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    **scoring: Any,
) -> Tensor:
    """Runs one layer's attention for a step of `generate_batch`.

    `kernel` takes the arguments of `attention`. The sequences lie end to end on the token axis. Any
    padding after them gets an output of 0.
    """
    queries, keys = sum(step.q_lens), sum(step.kv_lens)
    pools = compact_pair(key, value)
    k, v = pools or (tokens[0, :keys] for tokens in dense_pair(key, value))
    q = query[0, :, :queries].transpose(0, 1)
    out = kernel(q, k, v, **scoring, **step.keywords(paged=pools is not None))
    return pad(out[None], (0, 0, 0, 0, 0, query.shape[2] - queries))
