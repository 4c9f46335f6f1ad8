"""A plan's problem, planned again for another machine or by another partitioner."""

import json
from typing import Any

from splitcore import _native
from splitcore._plan import Plan

PARTITIONERS = tuple(_native.Partitioner.__members__)


def describe_on_machine(plan: Plan, machine: dict[str, Any], partitioner: str) -> dict[str, Any]:
    """The fields `problem`, `workers`, `merges` and `pooled` of `Plan.to_dict`, for that machine.

    `machine` has a `name`, its `cores` and, for an Ascend, the fields of its tiles.
    """
    text = _native.describe_on_machine(
        plan._plan, _native.MachineKind[machine["name"]], machine, _native.Partitioner[partitioner]
    )
    description: dict[str, Any] = json.loads(text)
    return description
