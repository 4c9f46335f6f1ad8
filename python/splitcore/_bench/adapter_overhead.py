"""Measures the time that the transformers adapter and `Cache` take in a model's decode steps.

The calls are timed inside the running model, whose weights push their code out of the CPU's caches.
A loop of those calls alone would be much faster.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np

from splitcore._bench.workload import OURS

_RUNS = 7


def overhead_of(generate: Callable[[], object]) -> dict[str, float]:
    """Returns the microseconds for each layer in the median step of several runs of `generate`.

    That is the time in our mask function, our attention function and `Cache.update`, less the time
    in the native attention call. The model must make one mask in each step.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from splitcore._transformers import shortcut
    from splitcore._transformers.cache import Cache

    mask, attention, update, native = [_Timer() for _ in range(4)]
    with ExitStack() as patches:
        for timer, registry in (mask, AttentionMaskInterface), (attention, AttentionInterface):
            functions: dict[str, Any] = registry._global_mapping
            patches.enter_context(patch.dict(functions, {OURS: timer.around(functions[OURS])}))
        for timer, owner, name in (update, Cache, "update"), (native, shortcut, "attend_plain"):
            patches.enter_context(patch.object(owner, name, timer.around(getattr(owner, name))))
        for _ in range(_RUNS):
            generate()
    steps = len(mask.seconds)
    by_layer = np.add(attention.seconds, update.seconds) - native.seconds
    by_step = by_layer.reshape(steps, -1).sum(1) + mask.seconds
    layers = len(by_layer) // steps
    return {"us a layer outside the kernel": 1e6 * float(np.median(by_step)) / layers}


class _Timer:
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that calls `function`, and appends its time to `seconds`."""
        record, clock = self.seconds.append, time.perf_counter

        def timed(*arguments: Any, **options: Any) -> Any:
            start = clock()
            result = function(*arguments, **options)
            record(clock() - start)
            return result

        return timed
