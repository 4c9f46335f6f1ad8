"""Decides from a call's arguments whether the kernel can serve it, and with which keywords.

Dynamo traces this file, so uncompiled and compiled calls follow the same rules.
"""

from typing import Any

import torch
from torch import Tensor

from splitcore._tensor_checks import any_requires_gradients
from splitcore._transformers.eager import Eager
from splitcore._transformers.variants import Variant

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def unfit_arguments(
    eager: Eager,
    variant: Variant,
    is_training: bool,
    operands: tuple[Tensor, Tensor, Tensor, Tensor | None],
    options: dict[str, Any],
) -> str | None:
    """Returns the reason why a call must go to the eager function, or None if none shows here.

    `operands` are the query, the key, the value and the mask.
    """
    query, is_int8 = operands[0], variant.get("compute") == "int8"
    # The 8-bit mode has no gradient. In training it is also left out of calls that need none,
    # because reentrant checkpointing makes such a call first, and both runs must agree.
    if is_training and is_int8:
        return "gradients"
    if torch.is_grad_enabled():
        if any_requires_gradients(options.get("scaling"), options.get("softcap")):
            return "gradients"
        if (is_int8 or not query.is_cpu) and any_requires_gradients(
            *operands, options.get("position_bias"), options.get("s_aux")
        ):
            return "gradients" if query.is_cpu else "device"
    if (
        is_training
        and (dropout := options.get("dropout"))
        and not (query.is_cpu and 0 < dropout < 1)
    ):
        return "dropout"
    for name in eager.other_keywords:
        if options.get(name) is not None:
            return name
    return None


def scoring_of(
    eager: Eager, variant: Variant, is_training: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """Returns the keywords of `attention` for the options that the eager function would apply."""
    scoring = {"scale": options.get("scaling"), **variant}
    if eager.applies_softcap:
        scoring["softcap"] = options.get("softcap")
    if eager.applies_sinks:
        scoring["sinks"] = options.get("s_aux")
    if is_training and options.get("dropout"):
        scoring["dropout"] = options["dropout"]
    return scoring


def with_one_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Converts operands of mixed dtypes as CPU autocast would in eager's matrix products."""
    if query.dtype is key.dtype is value.dtype or not torch.is_autocast_enabled("cpu"):
        return query, key, value
    dtype = torch.get_autocast_dtype("cpu")
    return query.to(dtype), key.to(dtype), value.to(dtype)
