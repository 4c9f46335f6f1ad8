"""Replaces PyTorch's `scaled_dot_product_attention` and `flex_attention`, for every thread."""

import threading
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

from torch.nn import functional
from torch.overrides import get_overridable_functions

from splitcore._torch.checkpointing import watch_checkpoints
from splitcore._torch.installed import install, uninstall
from splitcore._torch.sdpa import scaled_dot_product_attention, stock

_first_patch_lock = threading.Lock()


def patch() -> AbstractContextManager[object]:
    """Replaces PyTorch's `scaled_dot_product_attention` and `flex_attention` with splitcore's.

    The patch takes effect at once, for every thread. It lasts until `unpatch()` or, if the result
    is used in a `with` statement, until the block ends. Patches nest. A layer under
    `torch.utils.checkpoint` is recomputed with the function that its forward pass used. A name that
    was bound earlier, with `from ... import`, is not affected.
    """
    # These imports are slow, so `import splitcore.torch` leaves them out.
    from torch.nn.attention import flex_attention as flex_module

    from splitcore._torch.flex import flex_attention

    with _first_patch_lock:
        _keep_subclasses_working()
        watch_checkpoints()
    install(
        {
            (functional, "scaled_dot_product_attention"): scaled_dot_product_attention,
            (flex_module, "flex_attention"): flex_attention,
        }
    )
    block = ExitStack()
    block.callback(unpatch)
    return block


def unpatch() -> None:
    """Undoes the latest `patch()`. Does nothing if no patch is active."""
    uninstall()


@cache
def _keep_subclasses_working() -> None:
    """Lets tensor subclasses go on recognising PyTorch's own function while a patch is active.

    PyTorch identifies that function by comparing it with the one in `functional`, which a patch
    replaces. Yet the original is still called, for the calls that we pass on. If a `CausalBias` did
    not recognise such a call, its uninitialised memory would be read as a mask.
    """
    from torch.nn.attention.bias import CausalBias  # Slow, as it imports Dynamo.

    # Dynamo lets subclasses override only the functions in this list. PyTorch caches the list, so
    # build it while `functional` still holds the original.
    get_overridable_functions()
    original = vars(CausalBias)["__torch_function__"].__func__

    def hook(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = functional.scaled_dot_product_attention if func is stock else func
        return original(cls, func, types, args, kwargs)

    CausalBias.__torch_function__ = classmethod(hook)  # type: ignore[method-assign, assignment]
