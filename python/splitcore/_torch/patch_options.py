"""The options of `patch()`, which the drop-ins read at each call."""

from typing import NamedTuple, get_args

from splitcore._call import Compute
from splitcore._torch.context import in_hidden_training


class PatchOptions(NamedTuple):
    """The keywords of `attention` that a patch sets for every call that it serves."""

    compute: Compute = "exact"
    batch_invariant: bool = False


# The options of the latest active patch. A patch installs them as it does its functions, so they
# nest and return for a checkpoint's second run in the same way. Read them as
# `patch_options.current`, which also makes compiled code follow a change.
current = PatchOptions()


def checked_options(compute: Compute, batch_invariant: bool) -> PatchOptions:
    if not isinstance(compute, str) or compute not in get_args(Compute):
        raise ValueError(f"compute is {compute!r}; expected 'exact' or 'int8'")
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"batch_invariant is {batch_invariant!r}; expected True or False")
    return PatchOptions(compute, batch_invariant)


def exact_in_training(compute: Compute, needs_gradients: bool = False) -> Compute:
    """Returns `compute` for a call that cannot go to PyTorch. The 8-bit mode has no gradient."""
    if compute == "int8" and (needs_gradients or in_hidden_training()):
        return "exact"
    return compute
