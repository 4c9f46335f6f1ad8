"""Every benchmark workload, by group."""

from splitcore._bench import (
    ascend_workloads,
    attention_workloads,
    block_workloads,
    encoder_workloads,
    feature_workloads,
    model_workloads,
    split_workloads,
    sweep_workloads,
    training_workloads,
)
from splitcore._bench.workload import Workload

GROUPS = {
    "attention": attention_workloads.PEERS,
    "neighbours": attention_workloads.NEIGHBOURS,
    "scaling": attention_workloads.SCALING,
    "threads": attention_workloads.THREADS,
    "int8-compute": attention_workloads.INT8,
    "caches": feature_workloads.CACHES,
    "masks": feature_workloads.MASKS,
    "split": split_workloads.WORKLOADS,
    "ascend": ascend_workloads.WORKLOADS,
    "training": training_workloads.WORKLOADS,
    "block-sparse": block_workloads.WORKLOADS,
    "model": [*encoder_workloads.WORKLOADS, *model_workloads.WORKLOADS],
    "sweep": sweep_workloads.WORKLOADS,
}
# These groups take minutes each, so they run only when they are named.
ON_REQUEST = ("training", "block-sparse", "model", "sweep")


def select_workloads(names: list[str]) -> list[Workload]:
    """Returns the named workloads and groups. With no names, it returns all but ON_REQUEST."""
    names = names or [group for group in GROUPS if group not in ON_REQUEST]
    known = {workload.name: [workload] for group in GROUPS.values() for workload in group} | GROUPS
    for name in names:
        if name not in known:
            choices = ", ".join(each for each in known if not each.startswith("sweep-"))
            raise ValueError(f"there is no workload {name!r}; expected one of {choices}")
    return list(dict.fromkeys(workload for name in names for workload in known[name]))
