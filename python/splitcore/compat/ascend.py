"""Ascend's SplitV and Split operators, and its planners for attention and for a split.

They follow the published behaviour, and have not been compared with a device.
"""

from collections.abc import Sequence
from typing import Any

import splitcore as sc
from splitcore import _native
from splitcore._arrays import Array
from splitcore._ascend_fields import (
    BATCH_FIELDS,
    BUFFER_FIELDS,
    REDUCER_FIELDS,
    TILE_FIELDS,
    read_cuts,
)
from splitcore._fields import Field, read_fields
from splitcore._graphs import outside_graphs
from splitcore._numbers import integer
from splitcore._split_kinds import Pieces, splitter_of

__all__ = ["plan", "split", "split_plan", "split_v"]

_PLAN_FIELDS = {"cores": Field(integer), **BATCH_FIELDS, **TILE_FIELDS, **REDUCER_FIELDS}
_SPLIT_FIELDS = {"element_bytes": Field(integer), "cores": Field(integer), **BUFFER_FIELDS}


@outside_graphs
def split_v(
    x: Array, size_splits: Sequence[int] | Array, split_dim: int, num_split: int | None = None
) -> Pieces:
    """Copies x into pieces of these sizes along an axis. One may be negative, for the rest."""
    x = _with_an_axis(x)
    sizes, axis = _cuts(x, sizes=size_splits, axis=integer(split_dim, "split_dim"))
    if num_split is not None and integer(num_split, "num_split") != len(sizes):
        raise ValueError(f"num_split is {num_split}; expected {len(sizes)}, as in size_splits")
    return sc.split(x, sizes, axis)


@outside_graphs
def split(split_dim: int, x: Array, num_split: int) -> Pieces:
    """Copies x into equal pieces along an axis. With one piece, `split_dim` is ignored."""
    x, pieces = _with_an_axis(x), integer(num_split, "num_split")
    return sc.split(x, *_cuts(x, pieces=pieces, axis=integer(split_dim, "split_dim")))


def plan(**fields: Any) -> dict[str, Any]:
    """Returns how Ascend divides the tiles of an attention call among its cores.

    It needs `cores`, `batch`, `kv_heads`, `q_len` or `q_lens`, and `kv_len` or `kv_lens`. It also
    takes `group_size`, `q_cumulative`, `kv_cumulative`, `prefix_len`, `has_mask`, `sparse_mode`,
    `pre_tokens`, `next_tokens`, `row_order`, `tile_rows`, `tile_keys`, `reducers_per_core` and
    `reduce_rows`. The result has `used_cores`, `max_cost`, `core_ends`, `first_part_index`,
    `reductions`, `max_parts` and `reducer_ends`. docs/planner.md defines them all.
    """
    return _native.ascend_plan(read_fields(fields, _PLAN_FIELDS))


def split_plan(**fields: Any) -> dict[str, Any]:
    """Returns how Ascend divides a split among its cores.

    It needs `shape`, `element_bytes`, `cores`, and `sizes` (SplitV) or `pieces` (Split). It also
    takes `axis` and `buffer_bytes`. The result has `strategy`, `used_cores` and the fields of that
    strategy. docs/planner.md defines them all.
    """
    return _native.ascend_split_plan(read_cuts(fields, _SPLIT_FIELDS))


def _cuts(x: Array, **fields: Any) -> tuple[list[int], int]:
    shape = splitter_of(x.__class__).shape(x)
    return _native.ascend_cuts(read_cuts({"shape": shape, **fields}, {}))


def _with_an_axis(x: Array) -> Array:
    """Gives a scalar the shape (1,), as Ascend does."""
    return x[None] if getattr(x, "ndim", None) == 0 else x
