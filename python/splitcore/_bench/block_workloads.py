"""The block-sparse workloads, timed against our own dense call or compiled FlexAttention."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench import peers
from splitcore._bench.attention_workloads import DECODE, checked_run, describe
from splitcore._bench.block_masks import BlockMasks, MaskedShape
from splitcore._bench.peak_memory import extra_bytes
from splitcore._bench.shapes import Qkv, Shape, rotating
from splitcore._bench.timing import Run
from splitcore._bench.training_workloads import FORWARD_PASSES
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import installed

_DENSE = "dense"
_BALANCE_WORKERS = 64
_KEEP_MASS = 0.95

_FLOAT32 = Shape([16384], [16384], 2, 2, 128)
_BFLOAT16 = replace(_FLOAT32, dtype="bfloat16")
_GROUPED = replace(_FLOAT32, q_heads=4, kv_heads=1)
_DECODE = replace(DECODE, kv_lens=[131072])
_LONG = Shape([131072], [131072], 8, 8, 128, "bfloat16")
# Half the tokens, because the float64 check of gradients covers a whole head.
_TRAINING = replace(_FLOAT32, q_lens=[8192], kv_lens=[8192])
_DOCUMENTS = (3000, 150, 1200, 700, 42, 2100, 1000)
_PACKED = Shape([sum(_DOCUMENTS)], [sum(_DOCUMENTS)], 8, 8, 128)


def _race(blocks: BlockMasks, runs: dict[str, Run]) -> Race:
    shape, plan = blocks.shape, blocks.shape.plan(mask=blocks.masks()[0])
    return Race(
        runs,
        (_DENSE,),
        operations=blocks.density * shape.operations(),
        cold_bytes=blocks.density * shape.cold_bytes(),
        scratch_bytes=plan.workspace_bytes / len(plan.worker_costs),
        predicted_seconds=max(plan.worker_costs) / 1e9,
        dtype=shape.dtype,
    )


def _beside_dense(blocks: BlockMasks) -> Race:
    data = blocks.shape.make_data()
    return _race(
        blocks, {OURS: blocks.checked_run(data[0]), _DENSE: checked_run(blocks.shape, data)}
    )


def random_blocks(shape: Shape, size: int, one_in: int = 10) -> Race:
    """Times random blocks against no mask. Decode has blocks for each KV head, as models do."""
    heads = shape.kv_heads if shape.q_lens[0] == 1 else shape.q_heads
    return _beside_dense(BlockMasks.random(shape, size, one_in, heads))


def uneven_blocks(shape: Shape, size: int) -> Race:
    """Times rows of very uneven density against no mask, and gives their plan's balance."""
    blocks = BlockMasks.uneven(shape, size)
    costs = shape.plan(_BALANCE_WORKERS, blocks.masks()[0]).worker_costs
    balance = {f"balance on {_BALANCE_WORKERS} workers": max(costs) * _BALANCE_WORKERS / sum(costs)}
    return replace(_beside_dense(blocks), measure_figures=lambda: balance)


def planning(shape: Shape, size: int, one_in: int) -> Race:
    """Times planning against the whole call, and measures the call's memory."""
    blocks, data = BlockMasks.random(shape, size, one_in, shape.q_heads), shape.make_data()[0]
    plan = rotating(partial(shape.plan, None), [[mask] for mask in blocks.masks()])
    run = blocks.checked_run(data)

    def memory() -> dict[str, float]:
        size_bytes = extra_bytes(run)
        return {} if size_bytes is None else {"MiB beyond inputs and output": size_bytes / 2**20}

    runs = {OURS: plan, "whole call": run}
    return Race(runs, ("whole call",), measure_figures=memory, prepares_call=True)


def selection(shape: Shape, size: int) -> Race:
    """Times `select_blocks` against the dense call."""
    data = shape.make_data()
    q, k, _ = data[0]
    select = partial(sc.select_blocks, q, k, block_size=size, keep_mass=_KEEP_MASS)
    _check_selection(data[0], size, select()[0, 0])
    return Race({OURS: select, _DENSE: checked_run(shape, data)}, (_DENSE,), prepares_call=True)


def _check_selection(data: Qkv, size: int, kept: Array) -> None:
    """Checks that each row of the first head reaches the mass, and has no block to spare."""
    q, k = (x[0, 0].astype(float).reshape(-1, size, x.shape[-1]).mean(axis=1) for x in data[:2])
    shares = np.exp(q @ k.T / np.sqrt(q.shape[-1]))
    shares /= shares.sum(axis=-1, keepdims=True)
    excess = (shares * kept).sum(axis=-1) - _KEEP_MASS
    # The first block and the diagonal one are always kept, so up to three may be in excess.
    if not ((excess > -1e-4) & (excess < 3 * shares.max(axis=-1))).all():
        raise RuntimeError(f"{OURS} is wrong: its blocks miss the mass by {abs(excess).max():.2g}")


def training(shape: Shape, size: int) -> Race:
    """Times the forward and the backward pass through autograd against those with no mask."""
    from splitcore._bench.training_step import TrainingStep

    blocks = BlockMasks.random(shape, size, 10, shape.kv_heads)
    # The gradients are checked for the last KV head.
    masked = MaskedShape(**vars(shape), sees=lambda queries: blocks.visible(queries)[-1])
    sparse = partial(sc.attention, mask=blocks.masks()[0])
    runs = TrainingStep(masked, 0).checked_runs({OURS: sparse})
    runs |= TrainingStep(shape, 0).checked_runs({_DENSE: sc.attention})
    operations = FORWARD_PASSES * blocks.density * shape.operations()
    return Race(runs, (_DENSE,), operations=operations, dtype=shape.dtype)


def against_flex(shape: Shape, size: int) -> Race:
    """Times random blocks against FlexAttention, whose `BlockMask`s are built beforehand."""
    blocks, data = BlockMasks.random(shape, size, 10, shape.q_heads), shape.make_data()[0]

    def flex_runs() -> dict[str, Run]:
        from splitcore._bench import flex_peer, torch_peer

        attend = partial(flex_peer.compiled(), *map(torch_peer.to_tensor, data), None)
        run = rotating(attend, [[flex_peer.of_full_blocks(x, size)] for x in blocks.arrays])
        shape.check(flex_peer.NAME, data, torch_peer.to_arrays(run()), blocks.hiding())
        return {flex_peer.NAME: run}

    return replace(_race(blocks, {OURS: blocks.checked_run(data)}), prepare_peers=flex_runs)


def causal_documents(shape: Shape, lengths: tuple[int, ...]) -> Race:
    """Times our `flex_attention` against PyTorch's compiled one, on the same `BlockMask`."""
    from splitcore._bench import flex_peer
    from splitcore.torch import flex_attention

    documents = np.arange(len(lengths)).repeat(lengths)
    keys = np.arange(len(documents))

    def sees(queries: Array) -> Array:
        return (keys <= queries[:, None]) & (documents[queries, None] == documents)

    masked, data = MaskedShape(**vars(shape), sees=sees), shape.make_data()
    block_mask = flex_peer.of_causal_documents(documents)

    def runs_of(name: str, function: Callable[..., object]) -> dict[str, Run]:
        return peers.on_tensors(masked, data, {name: partial(function, block_mask=block_mask)})

    density = sum(length * (length + 1) / 2 for length in lengths) / len(documents) ** 2
    return Race(
        runs_of(OURS, flex_attention),
        baselines=(),
        operations=density * shape.operations(),
        prepare_peers=lambda: runs_of(flex_peer.NAME, flex_peer.compiled()),
        dtype=shape.dtype,
    )


def _workload(
    name: str, case: str, prepare: Callable[..., Race], shape: Shape, *arguments: object
) -> Workload:
    return Workload(name, f"{describe(shape)}, {case}", partial(prepare, shape, *arguments))


_TENTH = "10% of blocks of 128"

WORKLOADS = [
    _workload("blocks128", _TENTH, random_blocks, _FLOAT32, 128),
    _workload("blocks128-bf16", _TENTH, random_blocks, _BFLOAT16, 128),
    _workload("blocks-all", "all blocks of 128", random_blocks, _FLOAT32, 128, 1),
    _workload("blocks-all-bf16", "all blocks of 128", random_blocks, _BFLOAT16, 128, 1),
    _workload("blocks64", "10% of blocks of 64", random_blocks, _FLOAT32, 64),
    _workload("blocks16", "10% of blocks of 16", random_blocks, _FLOAT32, 16),
    _workload("blocks-grouped", f"{_TENTH} for each query head", random_blocks, _GROUPED, 128),
    _workload("blocks-uneven", f"{_TENTH}, in uneven rows", uneven_blocks, _FLOAT32, 128),
    _workload("blocks-decode", "10% of blocks of 64 for each KV head", random_blocks, _DECODE, 64),
    _workload("blocks-planning", "planning 1% of blocks of 128", planning, _LONG, 128, 100),
    # As many pairs as above, in a sixteenth of the blocks.
    _workload("blocks-planning512", "planning 1% of blocks of 512", planning, _LONG, 512, 100),
    _workload("blocks-select", "select_blocks for blocks of 128", selection, _FLOAT32, 128),
    _workload("blocks-select-bf16", "select_blocks for blocks of 128", selection, _BFLOAT16, 128),
]
if installed("torch"):
    WORKLOADS += [
        _workload("blocks-train", f"{_TENTH}, forward and backward", training, _TRAINING, 128),
        _workload("blocks-flex", _TENTH, against_flex, _FLOAT32, 128),
        _workload("blocks-flex-bf16", _TENTH, against_flex, _BFLOAT16, 128),
        _workload(
            "flex-documents",
            f"{len(_DOCUMENTS)} causal documents through flex_attention",
            causal_documents,
            _PACKED,
            _DOCUMENTS,
        ),
    ]
