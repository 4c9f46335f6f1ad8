"""The training workloads: forward and backward through autograd, timed against PyTorch."""

from dataclasses import replace
from functools import partial

from splitcore._bench.attention_workloads import PEER_SHAPES, PREFILL, describe
from splitcore._bench.shapes import Shape
from splitcore._bench.workload import OURS, Race, Workload
from splitcore._extras import require

# The forward pass has two matrix products, and the backward pass five of the same size.
FORWARD_PASSES = 3.5
# Half of prefill's heads, because with dropout PyTorch stores several whole score matrices.
_DROPOUT_SHAPE = replace(PREFILL, q_heads=16, kv_heads=4)


def against_torch(shape: Shape, dropout: float = 0.0) -> Race:
    """Times a step of training on a shape against the fastest of PyTorch's forms."""
    require("bench", "torch")
    from splitcore._bench import training_forms
    from splitcore._bench.training_step import TrainingStep

    step = TrainingStep(shape, dropout)
    return Race(
        step.checked_runs({OURS: training_forms.ours(shape, dropout)}),
        baselines=(),
        operations=FORWARD_PASSES * shape.operations(),
        prepare_peers=lambda: step.checked_runs(training_forms.of_torch(shape, dropout)),
        dtype=shape.dtype,
    )


def _workload(name: str, shape: Shape, dropout: float = 0.0) -> Workload:
    description = describe(shape) + (f", dropout {dropout}" if dropout else "")
    prepare = partial(against_torch, shape, dropout)
    return Workload(f"train-{name}", f"{description}, forward and backward", prepare)


WORKLOADS = [
    *(
        _workload(name, PEER_SHAPES[name])
        for name in ("prefill", "prefill-bf16", "dit64", "dit64-bf16", "window")
    ),
    _workload("dropout", _DROPOUT_SHAPE, 0.1),
]
