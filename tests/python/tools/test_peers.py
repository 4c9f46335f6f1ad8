"""The benchmarks' peers, and the limits with which their rows are compared."""

import sys
import time

import pytest

import splitcore as sc
from splitcore import _native
from splitcore._bench import peers, shapes, workload
from splitcore._bench.attention_workloads import against
from splitcore._bench.shapes import Shape
from splitcore._bench.timing import Limits, Timing
from splitcore._bench.workload import OURS, Workload, measure

SMALL = Shape([40], [40], 4, 4, 64)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("lengths", "options", "names"),
    [
        (([40, 7], [40, 7]), {}, ["OpenVINO", "OpenVINO static"]),
        (([70], [70]), {"causal": True}, ["OpenVINO", "OpenVINO paged"]),
        (([70], [70]), {"causal": True, "left": 9}, ["OpenVINO paged"]),
        (([8], [128]), {"causal": True}, ["OpenVINO", "OpenVINO paged"]),
        (([1, 1], [70, 33]), {"cold": True}, ["OpenVINO", "OpenVINO paged"]),
    ],
    ids=["ragged", "prefill", "window", "draft", "decode"],
)
def test_openvino_runs_each_kind_of_shape(monkeypatch, lengths, options, names, dtype):
    openvino = pytest.importorskip("splitcore._bench.openvino_peer", exc_type=ImportError)
    monkeypatch.setattr(shapes, "COLD_BYTES", 1)
    shape = Shape(*lengths, 4, 2, 64, dtype, **options)
    if not openvino.supports(shape):
        pytest.skip(f"OpenVINO has no {dtype} on this CPU")
    runs = peers.openvino_runs(shape, shape.make_data())  # It raises if a result is wrong.
    assert list(runs) == names
    assert sys.modules["openvino.tools.ovc"] is None


def test_openvino_is_left_out_if_it_does_not_import(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.delitem(sys.modules, "splitcore._bench.openvino_peer", raising=False)
    monkeypatch.delattr("splitcore._bench.openvino_peer", raising=False)
    assert list(peers.installed_runs(SMALL, SMALL.make_data())) == ["PyTorch", "ONNX Runtime"]


def test_the_ratio_is_against_the_best_of_any_peers(monkeypatch):
    seconds = {OURS: 2, "slow": 9, "best": 3}

    def look_up_times(runs, *_):
        return {name: Timing(seconds[name], 0) for name in runs}

    def prepare():
        return against(lambda *_: {"slow": dict, "best": dict}, SMALL)

    monkeypatch.setattr(workload, "time_interleaved", look_up_times)
    result = measure(Workload("small", "", prepare), Limits(), 1, dict)
    assert (result.baseline, result.ratio) == ("best", 1.5)


@pytest.mark.parametrize(("dot_rate", "bfloat16_rate"), [(0, 100), (50, 100), (200, 200)])
def test_bfloat16_has_the_limit_of_its_fastest_instruction(monkeypatch, dot_rate, bfloat16_rate):
    ticks = iter(range(100))  # Each probe takes one second.
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(_native, "run_multiply_adds", lambda: 100)
    monkeypatch.setattr(_native, "run_bfloat16_dots", lambda: dot_rate)
    limits = Limits()
    limits.probe()
    assert limits.least_seconds(400, "bfloat16", 0) == (400 / bfloat16_rate, "compute")
    assert limits.least_seconds(400, "float16", 0) == (4, "compute")


def test_the_dot_product_probe_runs_where_the_cpu_has_one():
    has_dots = any(isa.endswith("-bf16") for isa in sc.info()["isas"])
    assert _native.run_bfloat16_dots() == (2 * _native.run_multiply_adds() if has_dots else 0)
