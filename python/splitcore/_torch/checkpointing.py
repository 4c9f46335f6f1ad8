"""Makes the second run of a checkpointed layer use the first run's attention and options.

`torch.utils.checkpoint` runs a layer again in the backward pass. By then a patch or a dispatch mode
may have begun or ended. If one run used PyTorch's attention and the other ours, they would save
different tensors, and dropout would drop different weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch.utils import checkpoint

from splitcore._torch.context import as_in_first_run, in_dispatch_mode, in_hidden_training
from splitcore._torch.installed import Values, patched_values, using

_FIRST_RUN = "_splitcore_first_run"


class _FirstRun(NamedTuple):
    """The state in which a checkpointed layer first ran."""

    patched: Values | None = None  # As `patched_values` gave them.
    had_dispatch_mode: bool = False
    was_hidden_training: bool = False


@cache
def watch_checkpoints() -> None:
    """Makes every checkpoint of PyTorch's rerun its layer in the state of the first run.

    Each kind of checkpoint keeps its layer in an attribute, which becomes a `_Layer`. No function
    is replaced, so it does not matter how `checkpoint` was imported, and Dynamo still knows it.
    """
    for owner, name in (
        (getattr(checkpoint.CheckpointFunction, "_backward_cls", None), "run_function"),
        (getattr(checkpoint, "_CheckpointFrame", None), "recompute_fn"),
    ):
        if owner is not None:  # Both classes are private, so a later PyTorch may lack them.
            setattr(owner, name, _Layer(name))


class _Layer:
    """The attribute in which a checkpoint keeps the function that it will run again.

    The forward pass sets it, which records the state. The backward pass reads it, and gets a
    function that runs in that state.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, holder: object, layer: Callable[..., Any]) -> None:
        vars(holder)[self._name] = layer
        vars(holder)[_FIRST_RUN] = _FirstRun(
            patched_values(), in_dispatch_mode(), in_hidden_training()
        )

    def __get__(self, holder: object, owner: type | None = None) -> Any:
        if holder is None:
            return self
        if self._name not in vars(holder):
            raise AttributeError(self._name)
        layer = vars(holder)[self._name]
        # A checkpoint with no record is older than the first patch.
        first = vars(holder).get(_FIRST_RUN, _FirstRun())

        def rerun(*arguments: Any, **options: Any) -> Any:
            state = as_in_first_run(first.had_dispatch_mode, first.was_hidden_training)
            with using(first.patched), state:
                return layer(*arguments, **options)

        return rerun
