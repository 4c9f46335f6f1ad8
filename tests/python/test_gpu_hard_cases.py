"""The hard cases again, on the GPU."""

import pytest

import splitcore as sc
from test_hard_cases import *  # noqa: F403

# These go through the CPU's plans and threads, or an array too large to copy.
del test_batch_invariance, test_invariant_parts_grow_with_the_position  # noqa: F821
del test_offsets_past_two_gibibytes  # noqa: F821


@pytest.fixture
def isa(gpu, monkeypatch):
    for name in ("attention", "merge"):
        monkeypatch.setattr(sc, name, gpu.wrap(getattr(sc, name)))
