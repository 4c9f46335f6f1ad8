"""Adds our attention function and our mask function to transformers' registries, under a name."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from splitcore._call import Compute
from splitcore._torch.patch_options import PatchOptions, checked_options
from splitcore._transformers import NAME, models, paged
from splitcore._transformers.attention import attention_forward
from splitcore._transformers.masks import make_mask
from splitcore._transformers.variants import variants

# transformers looks for these inside a name. It would take ours for one of its own implementations,
# or for a kernel to download from the Hub.
_RESERVED_PARTS = ("eager", "sdpa", "flash", "flex_attention", "/", "|")


def add(name: str, compute: Compute = "exact", batch_invariant: bool = False) -> None:
    """Registers `name`, or gives it new options if it is already ours."""
    _check(name)
    options = checked_options(compute, batch_invariant)._asdict()
    variant = dict(options.items() - PatchOptions()._asdict().items())
    function = partial(attention_forward, splitcore_variant=variant)
    AttentionInterface.register(name, function)
    # Kosmos-2.5 looks the name up with `getattr`, and falls back to eager attention if that fails.
    setattr(AttentionInterface, name, staticmethod(function))
    AttentionMaskInterface.register(name, make_mask)
    variants[name] = variant
    models.install()
    paged.install()


def ensure_default() -> None:
    """Registers "splitcore", unless the user has done so, perhaps with options."""
    if NAME not in variants:
        add(NAME)


def _check(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"name is {name!r}; expected a string")
    if not name or any(part in name for part in _RESERVED_PARTS):
        raise ValueError(
            f"name is {name!r}; expected a word without any of {', '.join(_RESERVED_PARTS)}, "
            "to which transformers gives meanings of its own"
        )
    if name not in variants and (name in AttentionInterface() or hasattr(AttentionInterface, name)):
        raise ValueError(f"name is {name!r}, which is already in use; expected a new name")
