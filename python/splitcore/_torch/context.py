"""Detects the states of PyTorch in which a drop-in must pass a call on to the original function."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import NamedTuple

import torch
from torch import compiler
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class _Rerun(NamedTuple):
    """The state of a thread that is rerunning a checkpointed layer."""

    had_dispatch_mode: bool  # What `in_dispatch_mode` gave when the first run began.
    was_hidden_training: bool  # What `in_hidden_training` gave then.
    outer_modes: int  # How many dispatch modes were active when the rerun began.


_reruns: dict[int, _Rerun] = {}  # By thread.


def unfit_context() -> str | None:
    """Returns "gradients" or "tracing" if PyTorch's state rules out our kernel, and otherwise None.

    Autograd and tracers follow only PyTorch's operators, and would treat our result as a constant.
    `stats()` counts the call under the returned reason.
    """
    if forward_ad._current_level >= 0:
        return "gradients"
    if _are_functorch_transforms_active():
        return "tracing"
    # Compiled code may call splitcore, but a patch must not change what is exported. This test
    # comes first because, before PyTorch 2.15, Dynamo cannot trace `_is_tracing`.
    if is_dynamo_compiling():
        return "tracing" if is_strict_export() else None
    # A quick test comes first. PyTorch's flag is process-wide, so any thread may set or clear it.
    may_have_mode = _reruns or is_in_torch_dispatch_mode() or _len_torch_dispatch_stack()
    return "tracing" if (may_have_mode and in_dispatch_mode()) or _is_tracing() else None


def in_dispatch_mode() -> bool:
    """Whether this thread has a dispatch mode. A checkpoint's rerun gets the first run's answer."""
    rerun = _reruns.get(get_ident())
    if rerun is None:
        return bool(
            _len_torch_dispatch_stack()
            # The stack omits a fake mode that is written in C++, and the modes of `torch.export`.
            or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
            or torch._ops._len_torch_dispatch_stack_pre_dispatch()
        )
    return rerun.had_dispatch_mode or _len_torch_dispatch_stack() > rerun.outer_modes


def in_hidden_training() -> bool:
    """Whether a call may be one of two runs that must agree, though it needs no gradient itself.

    Reentrant checkpointing, PyTorch's or any other, runs a layer with gradients off in the forward
    pass of an `autograd.Function`, and again in the backward pass. This is true in both places. A
    rerun by `torch.utils.checkpoint` gets the first run's answer.
    """
    # `Function.apply` turns forward-mode gradients off too, which `torch.no_grad()` does not.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return True
    rerun = _reruns.get(get_ident())
    return torch._C._current_graph_task_id() != -1 if rerun is None else rerun.was_hidden_training


@contextmanager
def as_in_first_run(had_dispatch_mode: bool, was_hidden_training: bool) -> Iterator[None]:
    """Makes `in_dispatch_mode` and `in_hidden_training` give these answers in this block.

    A mode that begins inside the block, as that of selective checkpointing does, still counts.
    """
    thread = get_ident()
    outer = _reruns.get(thread)
    _reruns[thread] = _Rerun(had_dispatch_mode, was_hidden_training, _len_torch_dispatch_stack())
    try:
        yield
    finally:
        if outer is None:
            del _reruns[thread]
        else:
            _reruns[thread] = outer


def is_strict_export() -> bool:
    """Whether Dynamo is tracing for `torch.export`."""
    if hasattr(compiler, "is_exporting"):  # From PyTorch 2.7.
        return compiler.is_exporting()
    return bool(torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().export)


# This mark makes Dynamo call the function while tracing. If Dynamo traced its body instead, some
# versions would treat `is_exporting()` as always true.
is_strict_export._dynamo_marked_constant = True  # type: ignore[attr-defined]
