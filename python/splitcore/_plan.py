"""Plans: attention's work, divided between workers once and then run many times."""

import json
import re
from typing import TYPE_CHECKING, Any, Literal, overload

from splitcore import _native
from splitcore._arrays import Array, ArrayT, borrow_output, dtype_name, is_on_gpu, kind_of
from splitcore._call import (
    Compute,
    Lengths,
    Operand,
    RunKeywords,
    attend,
    borrow_options,
    default_seed,
)
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask, borrow_mask, with_own_blocks
from splitcore._numbers import integer, integers
from splitcore._quantized import Format, Layout, data_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Plan:
    """An attention problem's work, divided between workers. `plan` makes one.

    The planner cuts the visible part of the score matrix into tiles, and gives each worker a share
    of about equal cost. A plan is immutable, and may run from several threads at once. A copy, or
    an unpickled plan, is planned again from the same arguments and worker count.
    """

    __slots__ = ("_arguments", "_mask_with_tensors", "_plan")

    def __init__(self, native: _native.Plan, arguments: dict[str, Any], /) -> None:
        self._plan = native
        self._arguments = arguments
        mask = arguments["mask"]
        has_tensors = mask is not None and (mask.tree is not None or mask.keep is not None)
        self._mask_with_tensors = mask if has_tensors else None

    @overload
    def run(
        self,
        q: ArrayT,
        k: Operand,
        v: Operand,
        workspace: Array | None = None,
        *,
        return_lse: Literal[False] = False,
        **keywords: "Unpack[RunKeywords]",
    ) -> ArrayT: ...
    @overload
    def run(
        self,
        q: ArrayT,
        k: Operand,
        v: Operand,
        workspace: Array | None = None,
        *,
        return_lse: Literal[True],
        **keywords: "Unpack[RunKeywords]",
    ) -> tuple[ArrayT, Any]: ...
    @overload
    def run(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        workspace: Array | None = None,
        *,
        return_lse: Literal[True],
        out: Array | None = None,
        out_dtype: Any = None,
        **keywords: "Unpack[RunKeywords]",
    ) -> tuple[Any, Any]: ...
    @overload
    def run(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        workspace: Array | None = None,
        *,
        return_lse: bool = False,
        out: Array | None = None,
        out_dtype: Any = None,
        **keywords: "Unpack[RunKeywords]",
    ) -> Any: ...
    @outside_graphs
    def run(
        self,
        q: Operand,
        k: Operand,
        v: Operand,
        workspace: Array | None = None,
        *,
        layout: Layout = "bhsd",
        scale: float | None = None,
        bias: Array | None = None,
        softcap: float | None = None,
        alibi_slopes: Array | None = None,
        sinks: Array | None = None,
        q_lens: Lengths | None = None,
        kv_lens: Lengths | None = None,
        q_starts: Lengths | None = None,
        kv_starts: Lengths | None = None,
        page_table: Array | None = None,
        shared_prefix: tuple[Operand, Operand] | None = None,
        qk_extra: tuple[Operand, Operand] | None = None,
        compute: Compute = "exact",
        dropout: float = 0.0,
        seed: int | None = None,
        return_lse: bool = False,
        out: Array | None = None,
        out_dtype: Any = None,
    ) -> Any:
        """Computes what `attention` does, and returns what it returns.

        The keywords are those of `attention`, except `mask` and `batch_invariant`, which the plan
        has fixed. The lengths default to the planned ones. If you give `q_lens`, it must equal the
        plan's. If you give `kv_lens`, each entry must be at most the plan's.

        `workspace` is optional scratch memory: a contiguous 1-D uint8 array on q's device, of at
        least `workspace_bytes`.
        """
        options = borrow_options(
            q,
            scale,
            bias,
            softcap,
            alibi_slopes,
            sinks,
            q_lens,
            kv_lens,
            q_starts,
            kv_starts,
            page_table,
            shared_prefix,
            qk_extra,
            compute,
            dropout,
            default_seed(q, dropout) if seed is None and dropout else seed,
        )
        mask = None if self._mask_with_tensors is None else borrow_mask(self._mask_with_tensors)
        scratch = None
        if workspace is not None:
            scratch = borrow_output(workspace, "workspace")
        elif is_on_gpu(like := data_of(q)):
            # Allocate through PyTorch, whose caching allocator may hold all the GPU's free memory.
            scratch = kind_of(like.__class__).allocate(like, [self.workspace_bytes], "uint8")[1]
        return attend(
            q, k, v, layout, options, mask, return_lse, out, out_dtype, False, self._plan, scratch
        )

    @property
    def worker_costs(self) -> list[int]:
        """The predicted time of each worker in use, in nanoseconds."""
        return self._plan.worker_costs()

    @property
    def workspace_bytes(self) -> int:
        """The least size of the `workspace` that `run` accepts."""
        return self._plan.workspace_bytes()

    def to_dict(self) -> dict[str, Any]:
        """Describes the problem, each worker's items and the merges, in JSON's types."""
        description: dict[str, Any] = json.loads(self._plan.to_json())
        return description

    def __reduce__(self) -> tuple[Any, ...]:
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
    """Divides an attention problem's work between workers, and returns a plan to run many times.

    One plan can serve every layer of a model, and every decode step up to the planned `kv_lens`.
    See "When to plan again" in docs/api.md.

    Args:
        q_lens: the number of queries in each sequence.
        kv_lens: the most keys that each sequence will have, not counting a shared prefix.
        q_heads, kv_heads: the head counts. q_heads must be a multiple of kv_heads.
        head_dim: the head dimension of q and k, plus that of any `qk_extra`.
        v_dim: the head dimension of v. Defaults to `head_dim`.
        dtype: the dtype of the unquantised inputs.
        kv_format: the quantised format of k, or of v if only v is quantised. None if neither is.
        mask: the mask of every run. The plan refers to its `tree` and `keep`, and reads them at
            each run. It copies its `blocks`.
        shared_prefix_len: the number of keys in the runs' `shared_prefix`.
        batch_invariant: see `attention`.
        device: where the runs' arrays will be: "cpu", "cuda", or a GPU such as "cuda:1".
        workers: the most workers to use. Defaults to the thread count on the CPU, and to two for
            each multiprocessor on a GPU.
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
    problem = {name: value for name, value in arguments.items() if name not in ("mask", "device")}
    native = _native.plan(
        **problem,
        mask=None if mask is None else borrow_mask(mask),
        cuda=device_type == "cuda",
        gpu=None if index is None else int(index),
    )
    if mask is not None and mask.blocks is not None:
        arguments["mask"] = with_own_blocks(mask)  # For copies and pickles of the plan.
    return Plan(native, arguments)


def _plan_again(arguments: dict[str, Any]) -> Plan:
    """Rebuilds a copied or unpickled plan. Pickles refer to this function, so keep its name."""
    return plan(**arguments)
