"""Hugging Face transformers models on splitcore."""

from typing import TYPE_CHECKING

from splitcore._extras import require
from splitcore._torch.stats import Stats
from splitcore._transformers import NAME, calls

if TYPE_CHECKING:
    from splitcore._transformers.cache import Cache

__all__ = ["Cache", "Stats", "register", "stats"]

# The oldest and the newest release of transformers, as in the extra in pyproject.toml.
_OLDEST, _NEWEST = (5, 25), (5, 27)


def register() -> None:
    """After this, models accept `attn_implementation="splitcore"`."""
    _require_supported_transformers()
    from torch.compiler import disable
    from transformers import AttentionInterface, AttentionMaskInterface

    from splitcore._transformers import models, paged
    from splitcore._transformers.attention import attention_forward
    from splitcore._transformers.masks import make_mask

    AttentionInterface.register(NAME, attention_forward)
    # Kosmos-2.5 looks the name up with `getattr`, and takes eager attention if that fails.
    setattr(AttentionInterface, NAME, staticmethod(attention_forward))
    AttentionMaskInterface.register(NAME, disable(make_mask))  # torch.compile cannot trace it.
    models.install()
    paged.install()


def stats(*, reset: bool = False) -> Stats:
    """The attention calls of all models on "splitcore" since the last reset, from all threads.

    `passed_on` holds those that went to the model's eager attention. `reset` starts the next count.
    """
    return calls.read(reset)


def __getattr__(name: str) -> object:
    if name != "Cache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_supported_transformers()
    from splitcore._transformers.cache import Cache

    return Cache


def _require_supported_transformers() -> None:
    """The adapter relies on details of transformers' masks and caches, which change often."""
    require("transformers", "torch", "transformers")
    from transformers import __version__ as version

    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) <= _NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (_OLDEST, _NEWEST))
        raise ImportError(
            f"splitcore.transformers needs transformers {oldest} to {newest}, and {version} is "
            "installed: pip install 'splitcore[transformers]'"
        )
