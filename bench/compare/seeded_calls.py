"""Seeded random calls of every operation, reduced to hashes of their results' bits."""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import splitcore as sc

# The tests' generator, which combines every option of `attention`. It has no type annotations.
RandomCall: Any = import_module("random_calls").RandomCall


class LongRows(RandomCall):  # type: ignore[misc]
    """Rows long enough to be split between workers and summed in several segments."""

    query_limits = (1, 1, 4, 12)
    key_limits = (2000, 12000)


class ManyRows(RandomCall):  # type: ignore[misc]
    """Enough queries for several row blocks, and for the dot-product kernels."""

    query_limits = (300,)
    key_limits = (400,)


def _attention(kind: Any, seed: int, **options: Any) -> Sequence[Any]:
    call = kind(seed)
    results: Sequence[Any] = sc.attention(
        call.q, call.k, call.v, return_lse=True, **call.options, **options
    )
    return results


def _extreme_values(seed: int) -> Sequence[Any]:
    """V holds NaN, infinity and values whose sum overflows, so the repair passes run."""
    call = RandomCall(seed)
    if isinstance(call.v, np.ndarray):
        call.v = call.v.copy()
        extremes = [np.nan, np.inf, *[6e4 if call.v.dtype == np.float16 else 3e38] * 30]
        chosen = call.rng.random(call.v.shape) < 0.05
        call.v[chosen] = call.rng.choice(extremes, chosen.sum())
    return _attention(lambda _: call, seed)


def _quantize(seed: int) -> Sequence[Any]:
    rng = np.random.default_rng(seed)
    formats: list[Any] = ["int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4"]
    x = rng.standard_normal(tuple(rng.integers(1, [3, 4, 40, 130])), np.float32)
    quantized = sc.quantize(x, formats[seed % len(formats)])
    return quantized.data, quantized.scale, quantized.dequantize()


def _split(seed: int) -> Sequence[Any]:
    rng = np.random.default_rng(seed)
    sizes = rng.integers(0, rng.choice([3, 40, 900]), rng.integers(1, 9))
    x = rng.integers(0, 256, (rng.integers(1, 500), sizes.sum()), np.uint8)
    return sc.split(x, sizes, axis=1)


# Each kind of call, with the divisor that makes the slow kinds fewer.
_KINDS: dict[str, tuple[Callable[[int], Sequence[Any]], int]] = {
    "attention": (partial(_attention, RandomCall), 1),
    "attention, long rows": (partial(_attention, LongRows), 4),
    "attention, many rows": (partial(_attention, ManyRows), 4),
    "attention, int8 compute": (partial(_attention, ManyRows, compute="int8"), 4),
    "attention, extreme values": (_extreme_values, 1),
    "quantize": (_quantize, 1),
    "split": (_split, 1),
}


def hash_results(calls: int) -> dict[str, list[str]]:
    """For each kind of call, the hash of the result of each seed from 0 on."""

    def digest(arrays: Sequence[Any]) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    return {
        name: [digest(call(seed)) for seed in range(-(-calls // divisor))]
        for name, (call, divisor) in _KINDS.items()
    }
