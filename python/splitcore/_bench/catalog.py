"""Every benchmark workload, by group."""

from splitcore._bench import (
    ascend_rows,
    attention_rows,
    feature_rows,
    model_rows,
    split_rows,
    sweep_rows,
)
from splitcore._bench.workload import Workload

GROUPS = {
    "attention": attention_rows.PEERS,
    "neighbours": attention_rows.NEIGHBOURS,
    "scaling": attention_rows.SCALING,
    "threads": attention_rows.THREADS,
    "int8-compute": attention_rows.INT8,
    "caches": feature_rows.CACHES,
    "masks": feature_rows.MASKS,
    "split": split_rows.ROWS,
    "ascend": ascend_rows.ROWS,
    "model": model_rows.ROWS,
    "sweep": sweep_rows.ROWS,
}
# These groups take minutes each, so they run only when they are named.
ON_REQUEST = ("model", "sweep")


def select_workloads(names: list[str]) -> list[Workload]:
    """Returns the named workloads and groups. With no names, it returns all but ON_REQUEST."""
    names = names or [group for group in GROUPS if group not in ON_REQUEST]
    known = {row.name: [row] for group in GROUPS.values() for row in group} | GROUPS
    for name in names:
        if name not in known:
            choices = ", ".join(each for each in known if not each.startswith("sweep-"))
            raise ValueError(f"there is no workload {name!r}; expected one of {choices}")
    return list(dict.fromkeys(row for name in names for row in known[name]))
