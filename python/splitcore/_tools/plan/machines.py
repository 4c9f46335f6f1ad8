"""A plan's problem, shared out anew for any machine by any partitioner."""

import json
from typing import Any

from splitcore import _native
from splitcore._plan import Plan

PARTITIONERS = tuple(_native.Partitioner.__members__)


class MachinePlan:
    """`machine` has a `name`, its `cores` and, for an Ascend, the fields of its tiles."""

    def __init__(self, plan: Plan, machine: dict[str, Any], partitioner: str) -> None:
        self._mask = plan._mask
        self._plan = _native.plan_for_machine(
            plan._plan,
            _native.MachineKind[machine["name"]],
            machine,
            _native.Partitioner[partitioner],
        )

    def to_dict(self) -> dict[str, Any]:
        """The `problem`, `workers`, `merges` and `pooled` of `Plan.to_dict`."""
        description: dict[str, Any] = json.loads(self._plan.to_json())
        return description

    def on_cpu(self) -> Plan:
        """The same shares, cuts and merges on this CPU's kernels."""
        return Plan(self._plan.on_cpu(), self._mask)
