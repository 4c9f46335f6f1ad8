"""The split workloads, timed against other libraries and against a flat copy of the same bytes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.timing import Run
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import installed

_PEERS = ("PyTorch", "ONNX Runtime")
_FLAT_COPIES = ("flat copy", "PyTorch flat copy")


@dataclass(frozen=True)
class _Case:
    """A split of a [rows, columns] array along its columns, into outputs allocated beforehand."""

    rows: int
    columns: int
    dtype: str
    # The sizes of the pieces, or a number of pieces with random sizes.
    cuts: Sequence[int] | int
    tensors: bool = True  # Whether splitcore gets PyTorch tensors, if PyTorch is installed.

    def sizes(self) -> list[int]:
        if not isinstance(self.cuts, int):
            return list(self.cuts)
        inner = np.random.default_rng(0).choice(self.columns - 1, self.cuts - 1, replace=False)
        return [int(size) for size in np.diff([0, *np.sort(inner + 1), self.columns])]

    def __str__(self) -> str:
        cuts = f"{self.cuts} random widths" if isinstance(self.cuts, int) else list(self.cuts)
        return f"[{self.rows}, {self.columns}] {self.dtype} into {cuts}"


def _checked(name: str, x: Array, sizes: list[int], bind: Callable[[Array, Any], Run]) -> Run:
    """Returns the run that `bind(x, out)` makes on new outputs, after checking it against NumPy."""
    out = [np.zeros((len(x), size), x.dtype) for size in sizes]
    run = bind(x, out)
    run()
    for piece, expected in zip(out, np.split(x, np.cumsum(sizes)[:-1], axis=1), strict=True):
        if piece.tobytes() != expected.tobytes():
            raise RuntimeError(f"{name} gave a wrong split of {list(x.shape)}")
    return run


def _ours(x: Array, out: list[Array]) -> Run:
    return partial(sc.split, x, [piece.shape[1] for piece in out], 1, out)


def _torch(x: Array, out: list[Array]) -> Run:
    import torch

    return partial(torch.split_with_sizes_copy, x, [piece.shape[1] for piece in out], 1, out=out)


def _torch_copy(x: Array, out: list[Array]) -> Run:
    return partial(out[0].copy_, x)


def _on_tensors(bind: Callable[[Array, Any], Run]) -> Callable[[Array, Any], Run]:
    import torch

    from splitcore._bench.torch_peer import to_tensor

    torch.set_num_threads(sc.get_num_threads())
    return lambda x, out: bind(to_tensor(x), [to_tensor(piece) for piece in out])


def _onnx(x: Array, out: list[Array]) -> Run:
    from onnx import helper

    from splitcore._bench.onnx_peer import session

    # ONNX Runtime takes no bfloat16 NumPy array, and only the element size matters to a split.
    if x.dtype.name == "bfloat16":
        x, out = x.view(np.float16), [piece.view(np.float16) for piece in out]
    names = [f"piece{index}" for index in range(len(out))]
    feed = {"x": x, "sizes": np.array([piece.shape[1] for piece in out], np.int64)}
    model = session(helper.make_node("Split", list(feed), names, axis=1), feed, names)
    binding = model.io_binding()
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name, piece in zip(names, out, strict=True):
        binding.bind_output(name, "cpu", 0, piece.dtype, piece.shape, piece.ctypes.data)

    def run() -> object:
        model.run_with_iobinding(binding)
        return feed, out  # Keeps them alive: the binding holds only their addresses.

    return run


def _race(case: _Case, baselines: tuple[str, ...]) -> Race:
    row_bytes = case.columns * np.dtype(case.dtype).itemsize
    x = np.random.default_rng(0).integers(0, 256, (case.rows, row_bytes), np.uint8).view(case.dtype)
    splits: dict[str, Callable[[Array, Any], Run]] = {OURS: _ours}
    copies: dict[str, Callable[[Array, Any], Run]] = {"flat copy": _ours}
    if installed("torch"):
        if case.tensors:
            splits[OURS] = _on_tensors(_ours)
        splits["PyTorch"] = _on_tensors(_torch)
        copies["PyTorch flat copy"] = _on_tensors(_torch_copy)
    if installed("onnx", "onnxruntime"):
        splits["ONNX Runtime"] = _onnx
    runs = {name: _checked(name, x, case.sizes(), bind) for name, bind in splits.items()}
    runs |= {name: _checked(name, x, [case.columns], bind) for name, bind in copies.items()}
    return Race(runs, baselines)


def _workload(name: str, case: _Case, baselines: tuple[str, ...]) -> Workload:
    return Workload(name, str(case), partial(_race, case, baselines))


WORKLOADS = [
    _workload("qkv", _Case(4096, 6144, "bfloat16", (4096, 1024, 1024)), _FLAT_COPIES),
    _workload("xyz", _Case(4 << 20, 3, "float32", (1, 1, 1)), _FLAT_COPIES),
    _workload("rgba", _Case(2 << 20, 4, "uint8", (1, 1, 1, 1)), _FLAT_COPIES),
    _workload("features", _Case(65536, 256, "float32", 64), _FLAT_COPIES),
    # `many` gives splitcore NumPy arrays, because the faster peer, ONNX Runtime, also gets them.
    # `many-tensors` adds the cost of handling 8192 PyTorch tensors.
    _workload("many", _Case(64, 65536, "float16", 8192, tensors=False), _PEERS),
    _workload("many-tensors", _Case(64, 65536, "float16", 8192), _PEERS),
    _workload("tiny-split", _Case(4, 48, "float32", (32, 8, 8)), _PEERS),
]
