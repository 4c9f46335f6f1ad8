"""The training rows of `splitcore bench`, on small shapes."""

import pytest
import torch

import splitcore as sc
from splitcore._bench import training_forms
from splitcore._bench.shapes import Shape
from splitcore._bench.training_step import TrainingStep
from splitcore._bench.training_workloads import against_torch

CAUSAL = Shape([300], [300], 4, 2, 32, causal=True)


@pytest.mark.parametrize(
    ("shape", "dropout", "forms"),
    [
        (Shape([70], [70], 2, 2, 32, "bfloat16"), 0, []),
        (CAUSAL, 0, ["PyTorch repeated", "PyTorch chunked"]),
        (Shape([600], [600], 1, 1, 32, causal=True, left=99), 0, ["PyTorch chunked"]),
        (CAUSAL, 0.1, ["PyTorch chunked"]),
    ],
    ids=["dense", "prefill", "window", "dropout"],
)
def test_every_form_passes_the_check_of_its_gradients(shape, dropout, forms):
    race = against_torch(shape, dropout)  # This and `prepare_peers` raise if a gradient is wrong.
    assert list(race.prepare_peers()) == ["PyTorch", *forms]
    assert race.operations == 3.5 * shape.operations()


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_a_right_result_with_a_wrong_gradient_is_refused(dropout):
    right = training_forms.ours(CAUSAL, dropout)

    def wrong(q, k, v):
        return right(q, torch.lerp(k, k.detach(), 0.01), v)

    with pytest.raises(RuntimeError, match="peer is wrong: the error of its gradient of k"):
        TrainingStep(CAUSAL, dropout).checked_runs({"peer": wrong})


def test_a_form_that_skips_the_dropout_is_refused():
    def skipping(q, k, v):
        return sc.attention(q, k, v, **CAUSAL.options())

    with pytest.raises(RuntimeError, match="peer is wrong"):
        TrainingStep(CAUSAL, 0.1).checked_runs({"peer": skipping})
