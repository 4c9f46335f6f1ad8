"""The sweep, which looks for sizes at which our speed drops sharply.

Each series varies one size, in float32, and is timed against PyTorch's fastest form.
"""

from collections.abc import Callable, Iterable
from functools import partial

from splitcore._bench.attention_workloads import against_torch, describe
from splitcore._bench.shapes import Shape
from splitcore._bench.workload import Workload

_QUERIES = (*range(1, 10), 12, 16, 17, 20, 24, 25, 32)

# Each series by name: its title, its axis label, its points, and the shape at a point.
SERIES: dict[str, tuple[str, str, Iterable[int], Callable[[int], Shape]]] = {
    "prefill": (
        "Causal prefill, H12 D64",
        "tokens",
        (2, 4, 8, 16, 17, 32, 48, 64, 100, 128, 256, 512, 1024, 2048),
        lambda n: Shape([n], [n], 12, 12, 64, causal=True),
    ),
    "encoder": (
        "Encoder, B4 H12 D64",
        "tokens",
        (2, 4, 8, 16, 17, 32, 48, 64, 100, 128, 197, 256, 512, 1024),
        lambda n: Shape([n] * 4, [n] * 4, 12, 12, 64),
    ),
    "keys": (
        "Decode, H32/8 D128",
        "keys",
        (1, 4, 16, 64, 256, 1024, 4096, 16384),
        lambda n: Shape([1], [n], 32, 8, 128),
    ),
    "width": (
        "Encoder, H8, 512 tokens",
        "width",
        (4, 8, 16, 20, 32, 40, 64, 72, 80, 100, 128, 192, 256, 512, 1024),
        lambda n: Shape([512], [512], 8, 8, n),
    ),
    "decode-width": (
        "Decode, H32/8, 2048 keys",
        "width",
        (4, 8, 16, 20, 32, 40, 64, 72, 80, 100, 128, 192, 256, 512, 1024),
        lambda n: Shape([1], [2048], 32, 8, n),
    ),
    "group": (
        "Decode, 4 KV heads, D128, 4096 keys",
        "group size",
        (*range(1, 9), 12, 16, 17, 24, 32, 64),
        lambda n: Shape([1], [4096], 4 * n, 4, 128),
    ),
    "queries": (
        "H8 D128, 4096 keys",
        "queries",
        _QUERIES,
        lambda n: Shape([n], [4096], 8, 8, 128),
    ),
    "grouped-queries": (
        "H32/8 D128, 2048 keys",
        "queries",
        _QUERIES,
        lambda n: Shape([n], [2048], 32, 8, 128),
    ),
}


def workload_name(series: str, point: int) -> str:
    return f"sweep-{series}-{point}"


WORKLOADS = [
    Workload(workload_name(series, n), describe(shape_at(n)), partial(against_torch, shape_at(n)))
    for series, (_, _, points, shape_at) in SERIES.items()
    for n in points
]
