"""The names, types and defaults of the inputs to Ascend's attention and split planners."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from splitcore._fields import Field, boolean, one_of, read_fields
from splitcore._numbers import integer, integers
from splitcore._split import size_entries

ROW_ORDERS = ("token_major", "head_major")
_UNBOUNDED = 2**31 - 1


def _shape(shape: Any, name: str) -> list[int]:
    if not isinstance(shape, Sequence | np.ndarray):
        raise TypeError(f"{name} is {shape!r}; expected a sequence of integers")
    return [integer(size, f"an entry of {name}") for size in shape]


BATCH_FIELDS = {
    "batch": Field(integer),
    "kv_heads": Field(integer),
    "group_size": Field(integer, 1),
    "q_len": Field(integer, None),
    "kv_len": Field(integer, None),
    "q_lens": Field(integers, ()),
    "kv_lens": Field(integers, ()),
    "q_cumulative": Field(boolean, False),
    "kv_cumulative": Field(boolean, False),
    "prefix_len": Field(integer, 0),
    "has_mask": Field(boolean, False),
    "sparse_mode": Field(integer, 0),
    "pre_tokens": Field(integer, _UNBOUNDED),
    "next_tokens": Field(integer, _UNBOUNDED),
}
TILE_FIELDS = {
    "tile_rows": Field(integer, 128),
    "tile_keys": Field(integer, 512),
    "row_order": Field(one_of(*ROW_ORDERS), ROW_ORDERS[0]),
}
REDUCER_FIELDS = {"reducers_per_core": Field(integer, 2), "reduce_rows": Field(integer, 8)}
BUFFER_FIELDS = {"buffer_bytes": Field(integer, 253952)}
CUT_FIELDS = {
    "shape": Field(_shape),
    "axis": Field(integer, 0),
    "sizes": Field(lambda sizes, _: sizes, None),
    "pieces": Field(integer, None),
}


def read_cuts(given: Mapping[str, Any], others: Mapping[str, Field]) -> dict[str, Any]:
    """Reads the fields of a split, and those in `others`.

    In the result, `sizes` is always a list. It is empty if `pieces` was given.
    """
    values = read_fields(given, {**CUT_FIELDS, **others})
    values["sizes"] = integers(size_entries(values["sizes"], values["pieces"]), "sizes")
    return values
