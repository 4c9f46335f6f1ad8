"""Runs Hugging Face transformers models on splitcore's attention. Call `register()` first."""

from typing import TYPE_CHECKING, TypeVar

from splitcore._call import Compute
from splitcore._extras import require
from splitcore._torch.stats import Stats
from splitcore._transformers import NAME, calls

if TYPE_CHECKING:
    import torch

    from splitcore._transformers.cache import Cache

__all__ = ["Cache", "Stats", "register", "stats", "unpad"]

_Model = TypeVar("_Model", bound="torch.nn.Module")

# The supported releases of transformers. They must match the extra in pyproject.toml.
_OLDEST, _NEWEST = (5, 25), (5, 27)


def register(name: str = NAME, compute: Compute = "exact", batch_invariant: bool = False) -> None:
    """Makes transformers models accept `attn_implementation=name`.

    `compute` and `batch_invariant` are those of `splitcore.attention`, and apply to every model on
    that name. Several names may carry different options.

    Raises ImportError if transformers is missing, or its version is not supported.
    """
    _require_supported_transformers()
    from splitcore._transformers import registry

    registry.add(name, compute, batch_invariant)


def unpad(model: _Model) -> _Model:
    """Makes an encoder run its layers on the real tokens only, and returns `model`.

    `model` is a BERT, RoBERTa, XLM-R, DistilBERT or ModernBERT, or a module that holds one, such as
    a `SentenceTransformer`. Its inputs and outputs stay padded. Any other architecture is refused.
    """
    _require_supported_transformers()
    from splitcore._transformers import unpad as unpadding

    unpadding.unpad(model)
    return model


def stats(*, reset: bool = False) -> Stats:
    """Counts the attention calls of all models on "splitcore" since the last reset, in all threads.

    `passed_on` holds the calls that went to the model's eager attention, by reason. It also
    counts each call that `unpad` left padded, under "unpad: " and the reason. With `reset`, the
    counts return to zero after they are read.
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
