"""Measures the time that the transformers adapter and `Cache` take in a model's decode steps.

The calls are timed inside the running model, whose weights push their code out of the CPU's caches.
A loop of those calls alone would be about twice as fast.
"""

import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from splitcore._bench.workload import OURS

_RUNS = 7


def overhead_of(generate: Callable[[], object]) -> dict[str, float]:
    """Returns the microseconds for each layer and token, as the median over runs of `generate`.

    That is the time in our mask function, our attention function and `Cache.update`, less the time
    in the native attention call.
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    from splitcore._transformers import operands
    from splitcore._transformers.cache import Cache

    mask, attention, update, native = timers = [_Timer() for _ in range(4)]
    results = []
    with ExitStack() as patches:
        for timer, registry in (mask, AttentionMaskInterface), (attention, AttentionInterface):
            functions: dict[str, Any] = registry._global_mapping
            patches.enter_context(patch.dict(functions, {OURS: timer.around(functions[OURS])}))
        for timer, owner, name in (update, Cache, "update"), (native, operands, "sdpa_if_plain"):
            patches.enter_context(patch.object(owner, name, timer.around(getattr(owner, name))))
        for _ in range(_RUNS):
            for timer in timers:
                timer.seconds.clear()
            generate()
            ours = sum(mask.seconds + attention.seconds + update.seconds) - sum(native.seconds)
            results.append(ours / len(attention.seconds))
    return {"us a layer outside the kernel": 1e6 * statistics.median(results)}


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
