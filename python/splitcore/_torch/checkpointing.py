"""Makes the second run of a checkpointed layer use the same attention functions as the first.

`torch.utils.checkpoint` runs a layer again in the backward pass. By then a patch or a dispatch mode
may have begun or ended. If one run used PyTorch's attention and the other ours, they would save
different tensors, and dropout would drop different weights.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch.utils import checkpoint

from splitcore._torch.context import as_in_first_run, in_dispatch_mode
from splitcore._torch.installed import Functions, patched_functions, using

_FIRST_RUN = "_splitcore_first_run"


class _FirstRun(NamedTuple):
    """The state in which a checkpointed layer first ran."""

    functions: Functions | None = None  # As `patched_functions` gave them.
    had_dispatch_mode: bool = False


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
        vars(holder)[_FIRST_RUN] = _FirstRun(patched_functions(), in_dispatch_mode())

    def __get__(self, holder: object, owner: type | None = None) -> Any:
        if holder is None:
            return self
        if self._name not in vars(holder):
            raise AttributeError(self._name)
        layer = vars(holder)[self._name]
        # A checkpoint with no record is older than the first patch.
        first = vars(holder).get(_FIRST_RUN, _FirstRun())

        def rerun(*arguments: Any, **options: Any) -> Any:
            with using(first.functions), as_in_first_run(first.had_dispatch_mode):
                return layer(*arguments, **options)

        return rerun
