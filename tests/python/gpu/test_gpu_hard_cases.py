"""The hard cases again, on the GPU."""

import pytest

import splitcore as sc
from core.test_hard_cases import *  # noqa: F403

# These tests need the CPU's plans and threads, or an array that is too large to copy.
del test_batch_invariance, test_invariant_parts_grow_with_the_position  # noqa: F821
del test_offsets_past_two_gibibytes  # noqa: F821


@pytest.fixture
def isa(gpu, monkeypatch):
    """Replaces the fixture that the imported tests use, and sends their calls to the GPU."""
    for name in ("attention", "merge"):
        monkeypatch.setattr(sc, name, gpu.wrap(getattr(sc, name)))
