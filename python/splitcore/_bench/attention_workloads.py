"""The attention workloads, timed against other libraries or a similar call of our own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import splitcore as sc
from splitcore._bench import peers
from splitcore._bench.shapes import Qkv, Shape, rotating
from splitcore._bench.timing import Run
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import installed

_LENGTHS_A = (512, 37, 120, 300, 64, 450, 18, 200)
_LENGTHS_B = (
    128,
    16384,
    256,
    8192,
    512,
    4096,
    1024,
    2048,
    177,
    12000,
    333,
    6000,
    700,
    3000,
    1500,
    900,
)


def _self_attention(lens: Any, heads: int, width: int, **more: Any) -> Shape:
    return Shape(lens, lens, heads, more.pop("kv_heads", heads), width, **more)


def _decode(lens: Any, q_heads: int, kv_heads: int, width: int, **more: Any) -> Shape:
    return Shape([1] * len(lens), lens, q_heads, kv_heads, width, "bfloat16", cold=True, **more)


DIT64 = _self_attention([4096], 8, 64)
PREFILL = _self_attention([2048], 32, 128, kv_heads=8, causal=True)
WINDOW = _self_attention([8192], 8, 128, causal=True, left=511)
DECODE = _decode([32768], 32, 8, 128)
RAGGED_DECODE = _decode(_LENGTHS_B, 32, 8, 128)
TINY = Shape([1], [128], 12, 12, 64)

SHAPES = {
    "dit64": DIT64,
    "dit128": replace(DIT64, width=128),
    "encoder": _self_attention([512] * 8, 12, 64),
    "ragged-encoder": _self_attention(_LENGTHS_A, 12, 64),
    "prefill": PREFILL,
    "window": WINDOW,
    "decode": DECODE,
    "mqa-decode": _decode([65536], 8, 1, 128),
    "ragged-decode": RAGGED_DECODE,
    "mla-decode": _decode([8192], 16, 1, 576, latent_width=512),
    "tiny": TINY,
}
_BFLOAT16_SHAPES = {
    f"{name}-bf16": replace(SHAPES[name], dtype="bfloat16")
    for name in ("dit64", "dit128", "encoder", "prefill", "window")
}
# Every shape that is timed against other libraries. A draft is a step of speculative decoding.
PEER_SHAPES = {
    **SHAPES,
    **_BFLOAT16_SHAPES,
    "mha-decode": _decode([8192], 32, 32, 128),
    **{f"draft{n}": replace(DECODE, q_lens=[n], causal=True) for n in (2, 4, 8, 16)},
}


def describe(shape: Shape) -> str:
    """Returns a shape in the manual's notation, such as "B1 H32/8 D128/128, 2048 keys, float32"."""
    keys = f"{min(shape.kv_lens)}-{max(shape.kv_lens)}" if shape.ragged else shape.kv_lens[0]
    queries = max(shape.q_lens)
    words = [
        f"B{len(shape.q_lens)} H{shape.q_heads}/{shape.kv_heads} D{shape.width}/{shape.v_width}",
        f"{keys} keys",
        "1 query" if queries == 1 else f"{queries} queries" if queries < min(shape.kv_lens) else "",
        "causal" if shape.causal else "",
        "" if shape.left is None else f"window of {shape.left + 1}",
        "bshd" if shape.tokens_first else "",
        shape.dtype,
    ]
    return ", ".join(word for word in words if word)


def checked_run(shape: Shape, data: list[Qkv] | None = None) -> Run:
    """Returns a run of our plain call for a shape, on NumPy arrays, after checking its result."""
    data = data or shape.make_data()
    run = rotating(partial(sc.attention, **shape.options()), data)
    shape.check(OURS, data[0], run())
    return run


def _race(shape: Shape, runs: dict[str, Run], baselines: tuple[str, ...], work: float = 1) -> Race:
    plan = shape.plan()
    scratch_bytes = plan.workspace_bytes / len(plan.worker_costs)
    return Race(
        runs,
        baselines,
        work,
        shape.operations(),
        shape.cold_bytes(),
        scratch_bytes,
        predicted_seconds=max(plan.worker_costs) / 1e9,
        dtype=shape.dtype,
    )


def against(peer_runs: Callable[[Shape, list[Qkv]], dict[str, Run]], shape: Shape) -> Race:
    """Times a shape against the fastest of the checked runs that `peer_runs` returns."""
    data = shape.make_data()
    if installed("torch"):
        # Give splitcore tensors too, so that both sides pay for PyTorch's allocator.
        runs = peers.on_tensors(shape, data, {OURS: partial(sc.attention, **shape.options())})
    else:
        runs = {OURS: checked_run(shape, data)}
    return replace(_race(shape, runs, ()), prepare_peers=partial(peer_runs, shape, data))


against_torch = partial(against, peers.torch_runs)
_against_peers = partial(against, peers.installed_runs)


def _against_exact(shape: Shape) -> Race:
    data = shape.make_data()
    run = rotating(partial(sc.attention, compute="int8", **shape.options()), data)
    shape.check(OURS, data[0], run(), tolerance=0.05)
    return Race({OURS: run, shape.dtype: checked_run(shape, data)}, (shape.dtype,))


def _patched(shape: Shape) -> Race:
    """Times the function that `patch()` installs against the one that it replaces."""
    import splitcore.torch
    from splitcore._bench import torch_peer

    data = shape.make_data()
    ours = torch_peer.plain(shape, splitcore.torch.scaled_dot_product_attention)
    runs = peers.on_tensors(shape, data, {OURS: ours, **torch_peer.forms(shape)})
    return _race(shape, runs, ("PyTorch",))


def _against_one_thread(shape: Shape) -> Race:
    run, usual = checked_run(shape), sc.get_num_threads()

    def run_on(threads: int) -> None:
        sc.set_num_threads(threads)
        run()
        sc.set_num_threads(usual)

    return Race({OURS: partial(run_on, 2), "one thread": partial(run_on, 1)}, ("one thread",))


def _against_own(shape: Shape, base_name: str, base: Shape) -> Race:
    """Compares our throughput on `shape` with that on `base`.

    Throughput is operations per second. For a cold shape, bytes per second are used instead if they
    give the higher ratio.
    """
    runs = {OURS: checked_run(shape), base_name: checked_run(base)}
    work_ratio = shape.operations() / base.operations()
    if shape.cold:
        work_ratio = max(work_ratio, shape.cold_bytes() / base.cold_bytes())
    return _race(shape, runs, (base_name,), work_ratio)


def _planning() -> Race:
    """Times the planning of 256 decode requests against running them.

    Running 16 requests 16 times stands in for running all 256, in a sixteenth of the memory.
    """
    shape, repeats = RAGGED_DECODE, 16
    many = replace(shape, q_lens=[*shape.q_lens] * repeats, kv_lens=[*shape.kv_lens] * repeats)
    plan = partial(many.plan, workers=64)
    run = checked_run(shape)
    return Race({OURS: plan, "running": lambda: [run() for _ in range(repeats)]}, ("running",))


def _variant(name: str, base_name: str, **changes: Any) -> Workload:
    """Returns a workload that times a changed copy of SHAPES[base_name] against the original."""
    base = SHAPES[base_name]
    shape = replace(base, **changes)
    prepare = partial(_against_own, shape, base_name, base)
    return Workload(f"{base_name}-{name}", describe(shape), prepare)


PEERS = [
    Workload(name, describe(shape), partial(_against_peers, shape))
    for name, shape in PEER_SHAPES.items()
]
if installed("torch"):
    PEERS.append(Workload("tiny-patched", "tiny through patch()", partial(_patched, TINY)))

INT8 = [
    Workload(f"{name}-int8", f"{name} with compute='int8'", partial(_against_exact, shape))
    for name, shape in PEER_SHAPES.items()
    if name in ("dit128", "prefill", "dit128-bf16", "prefill-bf16")
]

THREADS = [
    Workload(f"{name}-threads", f"{name} on two threads", partial(_against_one_thread, shape))
    for name, shape in SHAPES.items()
    if name
    not in ("decode", "ragged-decode", "tiny")  # These three are bound by memory or by latency.
]

NEIGHBOURS = [
    _variant("f16", "prefill", dtype="float16"),
    _variant("s4095", "dit64", q_lens=[4095], kv_lens=[4095]),
    *(_variant(f"d{width}", "dit64", width=width) for width in (72, 80, 96)),
    *(_variant(f"group{n}", "prefill", q_heads=8 * n) for n in (3, 7)),
    _variant("bshd", "prefill", tokens_first=True),
    *(_variant(f"d{width}", "decode", width=width) for width in (72, 80, 96)),
    *(_variant(f"group{n}", "decode", q_heads=8 * n) for n in (3, 7)),
    _variant("bshd", "decode", tokens_first=True),
]

SCALING = [
    _variant("x10", "prefill", q_lens=[20480], kv_lens=[20480], q_heads=8, kv_heads=2),
    _variant("x10", "window", q_lens=[81920], kv_lens=[81920]),
    _variant("x10", "decode", kv_lens=[327680]),
    Workload("planning", "256 decode requests for 64 workers", _planning),
]
