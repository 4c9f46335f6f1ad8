"""`torch.ops.splitcore`: the library's calls in a form that PyTorch's compilers can trace."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from splitcore._attention import attention, merge
from splitcore._mask import Align, Mask
from splitcore._quantized import Layout
from splitcore._split import split
from splitcore._tensor_checks import refuse_gradients

_LIBRARY = torch.library.Library("splitcore", "FRAGMENT")
# The dispatch keys of a call on plain tensors, with no mode or transform active.
_PLAIN_CALLS = {
    DispatchKeySet(device).add(autograd).raw_repr()
    for device, autograd in [
        (DispatchKey.CPU, DispatchKey.AutogradCPU),
        (DispatchKey.CUDA, DispatchKey.AutogradCUDA),
    ]
}


def define(schema: str, kernel: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """Adds an operator. `allocate` makes empty results with the shapes and strides of `kernel`'s.

    A call through `Library` takes half as long as one through `torch.library.custom_op`.
    """

    def at_autograd(keys: DispatchKeySet, *arguments: Any) -> Any:
        """Refuses tensors that need gradients, which would otherwise silently get none.

        Further down, torch.func, a subclass or a compiler has stripped the tensors of that need.
        """
        if keys.raw_repr() in _PLAIN_CALLS:  # The kernel gets these very tensors, and checks them.
            return kernel(*arguments)
        for name, tensor in _named_tensors(operator, arguments):
            refuse_gradients(tensor, name)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def without_data(*arguments: Any) -> Any:
        """Gives the empty results of a call on fake or meta tensors.

        One meta tensor is enough to bring a call here. Beside real ones it is refused, because the
        results would be real memory that nothing has written.
        """
        (first_name, first), *others = _named_tensors(operator, arguments)
        for name, tensor in others:
            if tensor.is_meta and not first.is_meta:
                raise TypeError(f"{name} is on the meta device; expected {first_name}'s device")
        return allocate(*arguments)

    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    operator = getattr(torch.ops.splitcore, name).default
    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(name, kernel, device)
    _LIBRARY.impl(name, at_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, without_data, lib=_LIBRARY)
    return operator


def _named_tensors(operator: Any, arguments: Sequence[Any]) -> list[tuple[str, Tensor]]:
    return [
        (parameter.name, value)
        for parameter, argument in zip(operator._schema.arguments, arguments, strict=False)
        for value in (argument if isinstance(argument, list | tuple) else [argument])
        if isinstance(value, Tensor)
    ]


def allocate_out_and_lse(
    q: Tensor, v: Tensor, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_empty((*rows, v.shape[-1]), dtype=dtype), q.new_empty(rows, dtype=torch.float32)


# A model's layers repeat a few bands, and making a `Mask` slows a small call.
_band_mask = lru_cache(maxsize=64)(Mask)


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
    band = left, right, align, offset, prefix
    mask = _band_mask(*band) if tree is keep is None else Mask(*band, tree, keep)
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
