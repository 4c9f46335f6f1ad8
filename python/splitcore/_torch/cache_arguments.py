"""Passes quantised caches to operators, whose arguments can be only tensors and plain values.

The codes take the cache's place, and each other field of a `Quantized` has a parameter of its own,
named `k_<field>` or `v_<field>`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from splitcore._quantized import Quantized

# The fields after `data`, with their types and defaults in a schema.
_FIELDS = {
    "scale": ("Tensor?", None),
    "format": ("str?", None),
    "offset": ("Tensor?", None),
    "block_axis": ("str", "dim"),
    "width": ("SymInt?", None),
}
_DEFAULTS = {field: default for field, (_, default) in _FIELDS.items()}


def cache_parameters(is_written: bool = False) -> list[str]:
    """Returns the schema's parameters for the fields of K and then of V."""
    parameters = []
    for cache in "kv":
        for field, (kind, default) in _FIELDS.items():
            name = f"{cache}_{field}"
            marked = kind.replace("Tensor", f"Tensor({name}!)") if is_written else kind
            parameters.append(f"{marked} {name}={default!r}")
    return parameters


def as_caches(k: Tensor, v: Tensor, arguments: Sequence[Any]) -> tuple[Any, Any]:
    """Returns each of k and v as it is, or as a `Quantized`.

    `arguments` are those of `cache_parameters`, without any trailing ones that have their defaults.
    """
    if not arguments:
        return k, v
    count = len(_FIELDS)
    return _as_cache("k", k, arguments[:count]), _as_cache("v", v, arguments[count:])


def value_width(v: Tensor, arguments: Mapping[str, Any]) -> Any:
    """Returns the head dimension of the values that v holds, given a call's arguments by name."""
    if arguments.get("v_width") is not None:
        return arguments["v_width"]
    has_two_in_a_byte = arguments.get("v_format") in ("int4", "mxfp4") and v.dtype is torch.uint8
    return v.shape[-1] * (2 if has_two_in_a_byte else 1)


def _as_cache(name: str, data: Tensor, arguments: Sequence[Any]) -> Tensor | Quantized:
    fields: dict[str, Any] = _DEFAULTS | dict(zip(_FIELDS, arguments, strict=False))
    given = [field for field, default in _DEFAULTS.items() if _differs(fields[field], default)]
    if not given:
        return data
    for needed in ("scale", "format"):
        if needed not in given:
            raise ValueError(f"{name}_{needed} is missing; expected it with {name}_{given[0]}")
    return Quantized(data, **fields)


def _differs(value: object, default: str | None) -> bool:
    return value is not None if default is None else value != default
