"""Workloads for masks, score terms and caches, each timed against our own call without them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.attention_workloads import DECODE, PREFILL, checked_run
from splitcore._bench.shapes import Qkv, Shape, aligned_zeros, rotating
from splitcore._bench.timing import COLD_BYTES, Run
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._quantized import Format

_UNMASKED = replace(PREFILL, causal=False)
_MASK_BLOCK = 128


def _race(run: Run, base_name: str, base: Run, shape: Shape, cold_bytes: int = 0) -> Race:
    runs = {OURS: run, base_name: base}
    return Race(runs, (base_name,), 1, shape.operations(), cold_bytes, dtype=shape.dtype)


def _pool(array: Array, page_size: int, order: Array) -> Array:
    """Scatters one sequence, [1, heads, tokens, width], into a pool of "bhsd" pages.

    The sequence's page i is stored at index `order[i]`.
    """
    heads, _, width = array.shape[1:]
    pool = aligned_zeros((len(order), heads, page_size, width), array.dtype.name)
    pool[order] = array.reshape(heads, -1, page_size, width).swapaxes(0, 1)
    return pool


def _paged(page_size: int) -> Race:
    shape, data = DECODE, DECODE.make_data()
    order = np.random.default_rng(0).permutation(shape.kv_lens[0] // page_size)
    pools = [(q, _pool(k, page_size, order), _pool(v, page_size, order)) for q, k, v in data]
    run = rotating(partial(sc.attention, page_table=order[None], kv_lens=shape.kv_lens), pools)
    shape.check(OURS, data[0], run())
    return _race(run, "decode", checked_run(shape, data), shape, shape.cold_bytes())


def _quantized(format: Format, **options: Any) -> Race:
    data = DECODE.make_data()
    caches: list[Qkv] = []
    size = 0
    while size * len(caches) < COLD_BYTES:
        q, *floats = data[len(caches) % len(data)]
        k, v = (sc.quantize(array, format, **options) for array in floats)
        caches.append((q, k, v))
        size = sum(array.nbytes for array in (k.data, k.scale, v.data, v.scale))
    run = rotating(sc.attention, caches)
    q, k, v = caches[0]
    DECODE.check(OURS, (q, k.dequantize(), v.dequantize()), run())
    return _race(run, "decode", checked_run(DECODE, data), DECODE, size)


def _shared_prefix() -> Race:
    """Times `shared_prefix` against a page table that lists the prefix's pages in every row."""
    requests, prefix, own, page = 32, 8192, 64, 16
    tail = Shape([1] * requests, [own] * requests, 32, 32, 128, "bfloat16")
    q, k, v = tail.make_data()[0]
    shared = replace(tail, q_lens=[1], kv_lens=[prefix]).make_data()[0][1:]

    def pool(shared_part: Array, own_part: Array) -> Array:
        tokens = np.concatenate([shared_part, *own_part[:, None]], axis=2)
        return _pool(tokens, page, np.arange(tokens.shape[2] // page))

    pools = pool(shared[0], k), pool(shared[1], v)
    own_pages = prefix // page + np.arange(requests * own // page).reshape(requests, -1)
    all_pages = np.hstack([np.tile(np.arange(prefix // page), (requests, 1)), own_pages])
    attend = partial(sc.attention, q, *pools)
    runs: dict[str, Run] = {
        OURS: partial(attend, page_table=own_pages, kv_lens=tail.kv_lens, shared_prefix=shared),
        "shared pages": partial(attend, page_table=all_pages, kv_lens=[prefix + own] * requests),
    }
    last = q[-1:], *(np.concatenate([s, x[-1:]], 2) for s, x in zip(shared, (k, v), strict=True))
    whole = replace(tail, q_lens=[1], kv_lens=[prefix + own])
    for name, run in runs.items():
        whole.check(name, last, np.asarray(run())[-1:])  # type: ignore[arg-type]
    return Race(runs, ("shared pages",), 1, requests * whole.operations(), dtype=whole.dtype)


def _dense(make_keep: Callable[[int], Array], as_bias: bool = False) -> Race:
    """Times a dense mask against no mask, by their throughput in visible pairs."""
    data, keep = _UNMASKED.make_data(), make_keep(_UNMASKED.q_lens[0])
    bias = np.where(keep, 0, -np.inf).astype(np.float32)
    options: dict[str, Any] = {"bias": bias} if as_bias else {"mask": sc.Mask(keep=keep)}
    run = rotating(partial(sc.attention, **options), data)
    _UNMASKED.check(OURS, data[0], run(), lambda scores, _heads, queries: scores + bias[queries])
    share = float(keep.mean())
    runs = {OURS: run, "unmasked": checked_run(_UNMASKED, data)}
    return Race(runs, ("unmasked",), share, share * _UNMASKED.operations())


def _triangle(size: int) -> Array:
    return np.tri(size, dtype=bool)


def _sparse_blocks(size: int) -> Array:
    count = size // _MASK_BLOCK
    blocks = np.random.default_rng(0).permuted(np.tile(np.arange(count), (count, 1)), axis=1)
    return np.kron(blocks < count // 4, np.ones((_MASK_BLOCK, _MASK_BLOCK), bool))


def _with_options(
    shape: Shape, base_name: str, options: dict[str, Any], adjust: Any = None
) -> Race:
    data = shape.make_data()
    run = rotating(partial(sc.attention, **shape.options(), **options), data)
    shape.check(OURS, data[0], run(), adjust)
    return _race(run, base_name, checked_run(shape, data), shape, shape.cold_bytes())


def _score_workloads(base_name: str, shape: Shape) -> list[Workload]:
    keys = np.arange(shape.kv_lens[0])
    slopes = 2.0 ** -np.linspace(0.25, 8, shape.q_heads)
    sinks = np.linspace(-1, 3, shape.q_heads)

    def with_alibi(scores: Array, heads: slice, queries: Array) -> Array:
        positions = queries[:, None] + len(keys) - shape.q_lens[0]
        return scores - slopes[heads, None, None] * abs(positions - keys)

    def with_sink(scores: Array, heads: slice, _queries: Array) -> Array:
        return np.dstack([scores, np.broadcast_to(sinks[heads, None], scores.shape[:2])])

    variants: list[tuple[str, dict[str, Any], Any]] = [
        ("softcap", {"softcap": 5}, lambda scores, *_: 5 * np.tanh(scores / 5)),
        ("alibi", {"alibi_slopes": slopes.astype(np.float32)}, with_alibi),
        ("sinks", {"sinks": sinks.astype(np.float32)}, with_sink),
        ("invariant", {"batch_invariant": True}, None),
    ]
    return [
        Workload(
            f"{base_name}-{name}",
            f"{base_name} with {', '.join(options)}",
            partial(_with_options, shape, base_name, options, adjust),
        )
        for name, options, adjust in variants
    ]


_FORMATS: list[Format] = ["int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4"]

CACHES = [
    *(
        Workload(f"pages{size}", f"decode from scattered pages of {size}", partial(_paged, size))
        for size in (1, 16, 32, 128)
    ),
    *(Workload(name, f"decode from {name}", partial(_quantized, name)) for name in _FORMATS),
    Workload("int8-channel", "int8, scales by channel", partial(_quantized, "int8", per="channel")),
    *(
        Workload(
            f"{name}-tokens",
            f"{name}, blocks along the tokens",
            partial(_quantized, name, block_axis="tokens"),
        )
        for name in _FORMATS[-2:]
    ),
    Workload(
        "shared-prefix",
        "32 sequences, each with 8192 shared keys and 64 of its own",
        _shared_prefix,
    ),
]

MASKS = [
    Workload("dense-causal", "a causal mask as keep", partial(_dense, _triangle)),
    Workload("bias-causal", "a causal mask as bias", partial(_dense, _triangle, True)),
    Workload(
        "dense-blocks",
        "keep leaves a quarter of the blocks visible",
        partial(_dense, _sparse_blocks),
    ),
    *_score_workloads("prefill", PREFILL),
    *_score_workloads("decode", DECODE),
]
