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
    """Adds an operator to `torch.ops.splitcore`, and returns it.

    `kernel` does the work. `allocate` takes the same arguments, and makes empty results with the
    shapes and strides that `kernel` would give, for tracing. This uses `Library` directly, because
    a call then takes half as long as one through `torch.library.custom_op`.
    """

    def at_autograd(keys: DispatchKeySet, *arguments: Any) -> Any:
        """Refuses tensors that need gradients, which would otherwise silently get none.

        The check must be made at the Autograd dispatch key. By the time that the kernel runs,
        `torch.func`, a tensor subclass or a compiler may have replaced the tensors with ones that
        need no gradients.
        """
        # In a plain call the kernel gets these same tensors, and checks them itself.
        if keys.raw_repr() in _PLAIN_CALLS:
            return kernel(*arguments)
        for name, tensor in _named_tensors(operator, arguments):
            refuse_gradients(tensor, name)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def without_data(*arguments: Any) -> Any:
        """Returns the empty results of a call on fake or meta tensors.

        PyTorch sends a call here if any one tensor is on the meta device. Such a call is refused if
        its first tensor is real, because the results would be real memory that nothing has written.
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
    """Returns each tensor in `arguments`, including those in lists, with its parameter's name."""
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


# Masks without tensors are cached: a model's layers repeat a few bands, and making a `Mask` slows a
# small call.
_band_mask = lru_cache(maxsize=64)(Mask)


# The dispatcher passes arguments by position, and omits trailing ones that have their defaults.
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
    # The length of the piece whose size is -1. The final "- 1" undoes that -1 in the sum.
    rest = x.shape[axis] - sum(sizes) - 1
    sizes = [rest if isinstance(size, int) and size == -1 else size for size in sizes]
    return [x.new_empty(piece.shape) for piece in x.split_with_sizes(sizes, axis)]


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
