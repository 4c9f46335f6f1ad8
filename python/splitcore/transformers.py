"""Runs Hugging Face transformers models on splitcore's attention. Call `register()` first."""

from typing import TYPE_CHECKING

from splitcore._extras import require
from splitcore._torch.stats import Stats
from splitcore._transformers import NAME, calls

if TYPE_CHECKING:
    from splitcore._transformers.cache import Cache

__all__ = ["Cache", "Stats", "register", "stats"]

# The supported releases of transformers. They must match the extra in pyproject.toml.
_OLDEST, _NEWEST = (5, 25), (5, 27)


def register() -> None:
    """Makes transformers models accept `attn_implementation="splitcore"`.

    Raises ImportError if transformers is missing, or its version is not supported.
    """
    _require_supported_transformers()
    from torch.compiler import disable
    from transformers import AttentionInterface, AttentionMaskInterface

    from splitcore._transformers import models, paged
    from splitcore._transformers.attention import attention_forward
    from splitcore._transformers.masks import make_mask

    AttentionInterface.register(NAME, attention_forward)
    # Kosmos-2.5 looks the name up with `getattr`, and falls back to eager attention if that fails.
    setattr(AttentionInterface, NAME, staticmethod(attention_forward))
    # torch.compile cannot trace `make_mask`.
    AttentionMaskInterface.register(NAME, disable(make_mask))
    models.install()
    paged.install()


def stats(*, reset: bool = False) -> Stats:
    """Counts the attention calls of all models on "splitcore" since the last reset, in all threads.

    `passed_on` holds the calls that went to the model's eager attention, by reason. With `reset`,
    the counts return to zero after they are read.
    """
    return calls.read(reset)


def __getattr__(name: str) -> object:
    """Imports `Cache` on first use, so that importing this module does not import transformers."""
    if name != "Cache":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_supported_transformers()
    from splitcore._transformers.cache import Cache

    return Cache


def _require_supported_transformers() -> None:
    """Refuses other releases: we rely on details of their masks and caches, which change often."""
    require("transformers", "torch", "transformers")
    from transformers import __version__ as version

    if not _OLDEST <= tuple(map(int, version.split(".")[:2])) <= _NEWEST:
        oldest, newest = (f"{major}.{minor}" for major, minor in (_OLDEST, _NEWEST))
        raise ImportError(
            f"splitcore.transformers needs transformers {oldest} to {newest}, and {version} is "
            "installed: pip install 'splitcore[transformers]'"
        )
