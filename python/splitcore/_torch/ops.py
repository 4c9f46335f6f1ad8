"""`torch.ops.splitcore`: the library's calls in a form that PyTorch's compilers can trace."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from splitcore._attention import attention, merge
from splitcore._backward import Gradients, gradients_of, merge_gradients
from splitcore._mask import Align, Mask
from splitcore._quantized import Layout
from splitcore._split import split
from splitcore._torch import autograd
from splitcore._torch.cache_arguments import as_caches, cache_parameters
from splitcore._torch.define import Autograd, define
from splitcore._torch.define_attention import (
    Results,
    allocate_out_and_lse,
    define_attention,
    read_seed,
)
from splitcore._torch.saved_call import Options

# The keywords that are passed on to `attention` unchanged, with their types and defaults in the
# schema.
_KEYWORDS = {
    "scale": ("float?", None),
    "bias": ("Tensor?", None),
    "softcap": ("float?", None),
    "alibi_slopes": ("Tensor?", None),
    "sinks": ("Tensor?", None),
    "q_lens": ("Tensor?", None),
    "kv_lens": ("Tensor?", None),
    "q_starts": ("Tensor?", None),
    "kv_starts": ("Tensor?", None),
    "page_table": ("Tensor?", None),
    "batch_invariant": ("bool", False),
}
_LAST_KEYWORDS = (*_KEYWORDS, "dropout", "seed", "compute", "qk_extra")

ATTENTION_PARAMETERS = (
    "str layout='bhsd'",
    "ScalarType? out_dtype=None",
    "SymInt? left=None",
    "SymInt? right=None",
    "str align='bottom_right'",
    "SymInt offset=0",
    "SymInt prefix=0",
    "Tensor? tree=None",
    "Tensor? keep=None",
    *(f"{kind} {name}={default}" for name, (kind, default) in _KEYWORDS.items()),
)
# Those that come after `dropout` and `seed`.
_LAST_PARAMETERS = ("str compute='exact'", "Tensor[]? qk_extra=None", *cache_parameters())
# How many arguments come between v and those of `cache_parameters`.
_BEFORE_CACHES = len(ATTENTION_PARAMETERS) + len(_LAST_KEYWORDS) - len(_KEYWORDS)

# Masks without tensors are cached: a model's layers repeat a few bands, and making a `Mask` slows a
# small call.
_band_mask = lru_cache(maxsize=64)(Mask)


# The dispatcher passes arguments by position, and omits trailing ones that have their defaults.
def _options(
    layout: Layout = "bhsd",
    out_dtype: torch.dtype | None = None,
    left: int | None = None,
    right: int | None = None,
    align: Align = "bottom_right",
    offset: int = 0,
    prefix: int = 0,
    tree: Tensor | None = None,
    keep: Tensor | None = None,
    *rest: Any,
) -> Options:
    """Converts the operator's arguments after q, k and v to the keywords of `attention`."""
    band = left, right, align, offset, prefix
    mask = _band_mask(*band) if tree is keep is None else Mask(*band, tree, keep)
    options: Options = dict(zip(_LAST_KEYWORDS, rest, strict=False), layout=layout, mask=mask)
    if out_dtype is not None:
        options["out_dtype"] = out_dtype
    if "seed" in options:
        options["seed"] = read_seed(options["seed"])
    return options


def run_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    # Inference skips `drop_in_attention`, since passing the keywords on would slow a small call.
    attend: Any = autograd.drop_in_attention if torch.is_grad_enabled() else attention
    k, v = as_caches(k, v, rest[_BEFORE_CACHES:])
    return attend(q, k, v, return_lse=True, **_options(*rest))


def attention_gradients(
    results: Results, wanted: list[str], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Gradients:
    return gradients_of(q, k, v, *results, _options(*rest), wanted)


def _allocate_merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return allocate_out_and_lse(outs[0], outs[0].shape[-1])


def _allocate_merge_gradients(
    outs: Sequence[Tensor], lses: Sequence[Tensor], d_out: Tensor, d_lse: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    return [x.new_empty(x.shape) for x in outs], [x.new_empty(x.shape) for x in lses]


def _record_merge(run: Callable[..., Any], outs: list[Tensor], lses: list[Tensor]) -> Any:
    return autograd.record_merge(run, _merge_backward, outs, lses)


def _split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return list(split(x, sizes, axis))


def _allocate_split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    # The length of the piece whose size is -1. The final "- 1" undoes that -1 in the sum.
    rest = x.shape[axis] - sum(sizes) - 1
    sizes = [rest if isinstance(size, int) and size == -1 else size for size in sizes]
    return [x.new_empty(piece.shape) for piece in x.split_with_sizes(sizes, axis)]


def _record_split(
    run: Callable[..., Any], x: Tensor, sizes: Sequence[int], axis: int = 0
) -> list[Tensor]:
    return list(autograd.split(lambda x: run(x, sizes, axis), x, axis))


attention_operator = define_attention(
    "attention", ATTENTION_PARAMETERS, run_attention, attention_gradients, _LAST_PARAMETERS
)
define(
    "merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)",
    merge,
    _allocate_merge,
    Autograd(("outs", "lses"), _record_merge),
)
_merge_backward = define(
    "_merge_backward(Tensor[] outs, Tensor[] lses, Tensor d_out, Tensor d_lse) "
    "-> (Tensor[], Tensor[])",
    merge_gradients,
    _allocate_merge_gradients,
)
split_operator = define(
    "split(Tensor x, SymInt[] sizes, int axis=0) -> Tensor[]",
    _split,
    _allocate_split,
    Autograd(("x",), _record_split),
)
