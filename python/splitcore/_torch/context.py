"""The states of PyTorch in which a drop-in must leave a call to the original."""

import torch
from torch import compiler
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def unfit_context() -> str | None:
    """Why a call must be passed on, as `stats()` names it, or None if we may serve it.

    Autograd and tracers follow PyTorch's operators, and would take our result for a constant.
    """
    if forward_ad._current_level >= 0:
        return "gradients"
    if torch._C._are_functorch_transforms_active():
        return "tracing"
    # Compiled code may call us, but an exported program must run without splitcore. Before 2.15,
    # Dynamo cannot trace `_is_tracing`.
    if compiler.is_dynamo_compiling():
        return "tracing" if _is_exporting() else None
    return "tracing" if torch._C._is_tracing() or is_in_torch_dispatch_mode() else None


def _is_exporting() -> bool:
    """Whether Dynamo is tracing for `torch.export`."""
    if hasattr(compiler, "is_exporting"):  # From PyTorch 2.7.
        return compiler.is_exporting()
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)


# This makes Dynamo call the function while tracing. If it traced the body instead, some versions
# would take `is_exporting()` to be always true.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]
