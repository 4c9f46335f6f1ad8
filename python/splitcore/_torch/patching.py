"""Replaces PyTorch's attention functions with the drop-ins, for every thread."""

import threading
from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

from torch.nn import functional
from torch.overrides import get_overridable_functions

from splitcore._call import Compute
from splitcore._torch import patch_options
from splitcore._torch.checkpointing import watch_checkpoints
from splitcore._torch.installed import Values, install, uninstall
from splitcore._torch.sdpa import scaled_dot_product_attention, stock
from splitcore._torch.varlen import PYTORCH_HAS_VARLEN, varlen_attn

_first_patch_lock = threading.Lock()


def patch(
    compute: Compute = "exact", batch_invariant: bool = False
) -> AbstractContextManager[object]:
    """Replaces PyTorch's `scaled_dot_product_attention`, `flex_attention` and `varlen_attn`.

    The patch takes effect at once, for every thread. It lasts until `unpatch()` or, if the result
    is used in a `with` statement, until the block ends. Patches nest. A layer under
    `torch.utils.checkpoint` is recomputed with the function and the options that its forward pass
    used. A name that was bound earlier, with `from ... import`, is not affected.

    Args:
        compute, batch_invariant: as in `splitcore.attention`, for every call that a drop-in serves
            while this is the latest patch. Calls in training are never computed in "int8".
    """
    options = patch_options.checked_options(compute, batch_invariant)
    # These imports are slow, so `import splitcore.torch` leaves them out.
    from torch.nn.attention import flex_attention as flex_module

    from splitcore._torch.flex import flex_attention

    with _first_patch_lock:
        _keep_subclasses_working()
        watch_checkpoints()
    values: Values = {
        (patch_options, "current"): options,
        (functional, "scaled_dot_product_attention"): scaled_dot_product_attention,
        (flex_module, "flex_attention"): flex_attention,
    }
    if PYTORCH_HAS_VARLEN:
        from torch.nn.attention import varlen as varlen_module

        from splitcore._torch.varlen_stock import IS_REPLACEABLE

        if IS_REPLACEABLE:
            values[varlen_module, "varlen_attn"] = varlen_attn
    install(values)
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
