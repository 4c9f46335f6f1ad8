"""`torch.ops.splitcore`: the library's calls in a form that PyTorch's compilers can trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from splitcore._attention import attention, merge
from splitcore._mask import Align, Mask
from splitcore._numbers import refuse_gradients
from splitcore._quantized import Layout
from splitcore._split import split

_LIBRARY = torch.library.Library("splitcore", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """Adds an operator. `allocate` makes empty results with the shapes and strides of `kernel`'s.

    A call through `Library` takes half as long as one through `torch.library.custom_op`.
    """

    def trace(*arguments: Any) -> Any:
        # A compiled kernel gets detached tensors, so it cannot refuse them itself.
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=False):
            for value in argument if isinstance(argument, list | tuple) else [argument]:
                refuse_gradients(value, parameter.name)
        return allocate(*arguments)

    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.splitcore, name).default
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    torch.library.register_fake(operator, trace, lib=_LIBRARY)
    return operator


def allocate_out_and_lse(
    q: Tensor, v: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_empty((*rows, v.shape[-1]), dtype=dtype), q.new_empty(rows, dtype=torch.float32)


# The dispatcher gives arguments by position, and leaves out the defaults at the end.
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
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
) -> Any:
    mask = Mask(left, right, align, offset, prefix, tree, keep)
    options = dict(zip(_KEYWORDS, rest, strict=False))
    return attention(
        q, k, v, layout=layout, out_dtype=out_dtype, mask=mask, return_lse=True, **options
    )


def _allocate_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: str = "", out_dtype: Any = None, *rest: Any
) -> tuple[Tensor, Tensor]:
    return allocate_out_and_lse(q, v, out_dtype)


def _allocate_merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return allocate_out_and_lse(outs[0], outs[0])


def _split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    return list(split(x, sizes, axis))


def _allocate_split(x: Tensor, sizes: Sequence[int], axis: int = 0) -> list[Tensor]:
    rest = x.shape[axis] - sum(sizes) - 1
    sizes = [rest if isinstance(size, int) and size == -1 else size for size in sizes]
    return [x.new_empty(piece.shape) for piece in x.split_with_sizes(sizes, axis)]


# Keywords that `attention` takes as they are, with their types and defaults in the schema.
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

attention_operator = define(
    "attention(Tensor q, Tensor k, Tensor v, str layout='bhsd', ScalarType? out_dtype=None, "
    "SymInt? left=None, SymInt? right=None, str align='bottom_right', SymInt offset=0, "
    "SymInt prefix=0, Tensor? tree=None, Tensor? keep=None, "
    + ", ".join(f"{kind} {name}={default}" for name, (kind, default) in _KEYWORDS.items())
    + ") -> (Tensor, Tensor)",
    _attention,
    _allocate_attention,
)
define("merge(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)", merge, _allocate_merge)
define("split(Tensor x, SymInt[] sizes, int axis=0) -> Tensor[]", _split, _allocate_split)
