import json
import re
from typing import Any

from splitcore import _native
from splitcore._arrays import Array, dtype_name, kind_of, lend_output
from splitcore._call import Lengths, check_option_names, evaluate
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask, lend_mask, lend_mask_tensors
from splitcore._numbers import integer, integers
from splitcore._quantized import Format, Layout, Quantized

_NO_MASK = Mask()


class Plan:
    """A problem's visible tiles, cut into equal shares. Made by `plan`; immutable.

    A copy, or an unpickled plan, is planned again from the same arguments and worker count.
    """

    __slots__ = ("_arguments", "_mask", "_plan")

    def __init__(
        self, native: _native.Plan, mask: Mask | None, arguments: dict[str, Any] | None = None, /
    ) -> None:
        self._plan = native
        self._mask = mask or _NO_MASK
        self._arguments = arguments

    @outside_graphs
    def run(
        self,
        q: Array | Quantized,
        k: Array | Quantized,
        v: Array | Quantized,
        workspace: Array | None = None,
        *,
        layout: Layout = "bhsd",
        return_lse: bool = False,
        out: Array | None = None,
        out_dtype: Any = None,
        **options: Any,
    ) -> Any:
        """Runs the plan, with those keywords of `attention` that it did not fix.

        `kv_lens` may be shorter than the planned ones. `workspace` is a contiguous uint8 array of
        at least `workspace_bytes`.
        """
        check_option_names(options)
        loan = None if workspace is None else lend_output(workspace, "workspace")

        def run(call: _native.Call) -> None:
            scratch = loan
            if scratch is None and call.is_on_gpu():  # PyTorch's cache may hold all free memory.
                like = q.data if isinstance(q, Quantized) else q
                scratch = kind_of(like.__class__).allocate(like, [self.workspace_bytes], "uint8")[1]
            call.run(self._plan, *lend_mask_tensors(self._mask), scratch)

        return evaluate(run, q, k, v, options, layout, return_lse, out, out_dtype)

    @property
    def worker_costs(self) -> list[int]:
        """The modelled nanoseconds of each worker in use."""
        return self._plan.worker_costs()

    @property
    def workspace_bytes(self) -> int:
        return self._plan.workspace_bytes()

    def to_dict(self) -> dict[str, Any]:
        """The problem, each worker's items and the merges, ready for `json.dump`."""
        description: dict[str, Any] = json.loads(self._plan.to_json())
        return description

    def __reduce__(self) -> tuple[Any, ...]:
        if self._arguments is None:
            raise TypeError("this plan was cut for another machine; expected one made by `plan`")
        return _plan_again, (self._arguments,)

    def __repr__(self) -> str:
        description = self.to_dict()
        problem, costs = description["problem"], self.worker_costs
        items = sum(len(worker["items"]) for worker in description["workers"])
        balance = max(costs) * len(costs) / sum(costs) if costs else 1
        return (
            f"<Plan: {len(problem['q_lens'])} sequences, "
            f"{problem['q_heads']}/{problem['kv_heads']} heads, "
            f"widths {problem['head_dim']}/{problem['v_dim']}, {problem['dtype']}; "
            f"{len(costs)} workers, {items} items, {len(description['merges'])} merges, "
            f"largest share {balance:.3f} of the mean>"
        )


def plan(
    *,
    q_lens: Lengths,
    kv_lens: Lengths,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    v_dim: int | None = None,
    dtype: Any = "float32",
    kv_format: Format | None = None,
    mask: Mask | None = None,
    shared_prefix_len: int = 0,
    batch_invariant: bool = False,
    device: Any = "cpu",
    workers: int | None = None,
) -> Plan:
    """Shares a problem's work between at most `workers`.

    They are by default the threads, or on "cuda" two for each of the GPU's multiprocessors. One
    plan serves every layer, and every decode step up to the planned `kv_lens`.
    """
    if not (named := re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,9}))?", str(device))):
        raise ValueError(f"device is {device!r}; expected 'cpu' or 'cuda'")
    device_type, index = named.groups()
    if workers is None and device_type == "cpu":
        workers = _native.get_num_threads()
    arguments: dict[str, Any] = {
        "q_lens": integers(q_lens, "q_lens"),
        "kv_lens": integers(kv_lens, "kv_lens"),
        "q_heads": integer(q_heads, "q_heads"),
        "kv_heads": integer(kv_heads, "kv_heads"),
        "head_dim": integer(head_dim, "head_dim"),
        "v_dim": None if v_dim is None else integer(v_dim, "v_dim"),
        "dtype": dtype_name(dtype, "dtype"),
        "mask": mask,
        "kv_format": kv_format,
        "shared_prefix_len": integer(shared_prefix_len, "shared_prefix_len"),
        "batch_invariant": bool(batch_invariant),
        "device": named.string,
        "workers": None if workers is None else integer(workers, "workers"),
    }
    fields = {
        **arguments,
        "mask": lend_mask(mask),
        "cuda": device_type == "cuda",
        "gpu": None if index is None else int(index),
    }
    return Plan(_native.make_plan(fields), mask, arguments)


def _plan_again(arguments: dict[str, Any]) -> Plan:
    """Pickles refer to this function by its name."""
    return plan(**arguments)
