"""Detects the states of PyTorch in which a drop-in must pass a call on to the original function."""

import torch
from torch import compiler
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def unfit_context() -> str | None:
    """Returns "gradients" or "tracing" if PyTorch's state rules out our kernel, and otherwise None.

    Autograd and tracers follow only PyTorch's operators, and would treat our result as a constant.
    `stats()` counts the call under the returned reason.
    """
    if forward_ad._current_level >= 0:
        return "gradients"
    if torch._C._are_functorch_transforms_active():
        return "tracing"
    # Compiled code may call splitcore, but an exported program must run without it. This test comes
    # first because, before PyTorch 2.15, Dynamo cannot trace `_is_tracing`.
    if compiler.is_dynamo_compiling():
        return "tracing" if _is_exporting() else None
    return "tracing" if torch._C._is_tracing() or is_in_torch_dispatch_mode() else None


def _is_exporting() -> bool:
    """Whether Dynamo is tracing for `torch.export`."""
    if hasattr(compiler, "is_exporting"):  # From PyTorch 2.7.
        return compiler.is_exporting()
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)


# This mark makes Dynamo call the function while tracing. If Dynamo traced its body instead, some
# versions would treat `is_exporting()` as always true.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
