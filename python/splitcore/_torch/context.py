"""The states of PyTorch in which a drop-in must leave a call to the original."""

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def unfit_context() -> str | None:
    """The reason to count, if something is following PyTorch's operators.

    A kernel is not an operator, so its result would be recorded as a constant.
    """
    if forward_ad._current_level >= 0:
        return "gradients"
    is_followed = (
        torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or is_in_torch_dispatch_mode()
    )
    return "tracing" if is_followed else None
