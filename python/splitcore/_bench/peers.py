"""Finds the other libraries that are installed, and checks their attention before it is timed."""

from typing import Any

from splitcore._bench.shapes import Qkv, Shape, rotating
from splitcore._bench.timing import Run
from splitcore._extras import installed


def installed_runs(shape: Shape, data: list[Qkv]) -> dict[str, Run]:
    """Returns a checked run of each installed library's forms for the shape, by name."""
    return torch_runs(shape, data) | onnx_runs(shape, data) | openvino_runs(shape, data)


def on_tensors(shape: Shape, data: list[Qkv], forms: dict[str, Any]) -> dict[str, Run]:
    """Returns a run of each function on PyTorch tensors, after checking its result."""
    from splitcore._bench import torch_peer

    tensors = [[torch_peer.to_tensor(array) for array in arrays] for arrays in data]
    runs = {name: rotating(form, tensors) for name, form in forms.items()}
    for name, run in runs.items():
        shape.check(name, data[0], torch_peer.to_arrays(run()))
    return runs


def torch_runs(shape: Shape, data: list[Qkv]) -> dict[str, Run]:
    if not installed("torch"):
        return {}
    from splitcore._bench import torch_peer

    return on_tensors(shape, data, torch_peer.forms(shape))


def onnx_runs(shape: Shape, data: list[Qkv]) -> dict[str, Run]:
    if not installed("onnx", "onnxruntime"):
        return {}
    from splitcore._bench import onnx_peer

    if not onnx_peer.supports(shape):
        return {}
    run = onnx_peer.attention(shape, data[0])
    shape.check("ONNX Runtime", data[0], onnx_peer.to_arrays(shape, run()))
    return {"ONNX Runtime": run}


def openvino_runs(shape: Shape, data: list[Qkv]) -> dict[str, Run]:
    try:
        from splitcore._bench import openvino_peer
    except ImportError:
        return {}
    runs = openvino_peer.forms(shape, data) if openvino_peer.supports(shape) else {}
    for name, run in runs.items():
        shape.check(name, data[0], openvino_peer.to_arrays(run()))
    return runs
