"""Plans a problem again for another machine or with another partitioner, only to describe it."""

import json
from typing import Any

from splitcore import _native
from splitcore._plan import Plan

PARTITIONERS = tuple(_native.Partitioner.__members__)


def describe_on_machine(plan: Plan, machine: dict[str, Any], partitioner: str) -> dict[str, Any]:
    """Returns the `problem`, `workers`, `merges` and `pooled` of `Plan.to_dict` for a machine.

    `machine` holds `name` and `cores`, and for an Ascend also `tile_rows`, `tile_keys` and
    `row_order`.
    """
    text = _native.describe_on_machine(
        plan._plan, _native.MachineKind[machine["name"]], machine, _native.Partitioner[partitioner]
    )
    description: dict[str, Any] = json.loads(text)
    return description
