"""The backward passes of `attention` and `merge`, for arrays of any library."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from splitcore import _native
from splitcore._arrays import Array, as_floats, borrow, dtype_name, is_on_gpu, kind_of
from splitcore._call import AttentionKeywords, attend, borrow_options
from splitcore._graphs import outside_graphs
from splitcore._mask import borrow_mask
from splitcore._quantized import Layout, Quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The keywords of `attention` that `borrow_options` does not take.
_OTHER_KEYWORDS = frozenset(("layout", "mask", "batch_invariant", "out_dtype"))
_KEYWORDS = _OTHER_KEYWORDS | AttentionKeywords.__optional_keys__


@dataclass(frozen=True, eq=False)
class Gradients:
    """The gradients of an attention call's inputs, as `attention_backward` returns them.

    Each has its input's shape and dtype, and is None if the call has no such input.
    """

    q: Array
    k: Array
    v: Array
    bias: Array | None
    sinks: Array | None
    q_extra: Array | None
    k_extra: Array | None


@outside_graphs
def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None = None,
    *,
    out_dtype: Any = None,
    **options: "Unpack[AttentionKeywords]",
) -> Gradients:
    """Computes the gradients of the inputs of `attention`, without storing the score matrix.

    Args:
        q, k, v, out_dtype, options: the arguments that `attention` was given. With dropout, `seed`
            is required, and must be the same too.
        out, lse: what `attention` returned with `return_lse=True`.
        d_out: the gradient of the loss with respect to `out`, with its shape and dtype.
        d_lse: the same for `lse`, if the loss depends on it.

    Returns:
        The gradients of q, k, v, `bias`, `sinks` and `qk_extra`. Padding, hidden keys and rows
        that see no key get exactly 0.
    """
    if unknown := options.keys() - _KEYWORDS:
        raise TypeError(f"attention_backward() got an unexpected keyword argument {min(unknown)!r}")
    if out_dtype is not None:
        expected = dtype_name(out_dtype, "out_dtype")
        if (given := _native.describe(borrow(out, "out"), "out")[1]) != expected:
            raise TypeError(f"out has dtype {given}; expected {expected}, as out_dtype says")
    refuse_without_gradients(q, k, v, options)
    return gradients_of(q, k, v, out, lse, d_out, d_lse, options)


def attention_for_backward(
    q: Any, k: Any, v: Any, options: Mapping[str, Any], out_dtype: Any = None
) -> tuple[Any, Any, Any]:
    """Runs `attention` on PyTorch tensors, and returns (out, lse, residue).

    The residue is what the rounding of a 16-bit `out` took from each element, or None for float32.
    Given to `gradients_of` as the option `out_residue`, it saves two of seven matrix products.
    """
    residue = None
    if q.itemsize == 2 and (out_dtype is None or dtype_name(out_dtype, "out_dtype") != "float32"):
        shape = (*q.shape[:-1], *v.shape[-1:])
        residue, _ = kind_of(q.__class__).allocate(q, shape, "bfloat16")
    layout, native_options, mask, is_invariant = _borrow_keywords(q, options, out_residue=residue)
    out, lse = attend(q, k, v, layout, native_options, mask, True, None, out_dtype, is_invariant)
    return out, lse, residue


def _borrow_keywords(
    q: Array, options: Mapping[str, Any], **more: Any
) -> tuple[Layout, _native.Options | None, _native.Mask | None, bool]:
    """Returns the layout, the options, the mask and `batch_invariant`, as C++ takes them."""
    mask = options.get("mask")
    others = {name: value for name, value in options.items() if name not in _OTHER_KEYWORDS}
    return (
        options.get("layout", "bhsd"),
        borrow_options(q, **others, **more),
        None if mask is None else borrow_mask(mask),
        bool(options.get("batch_invariant")),
    )


def gradients_of(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None,
    options: Mapping[str, Any],
    wanted: Collection[str] | None = None,
    float32: bool = False,
    has_all_keys: bool = True,
) -> Gradients:
    """Does the work of `attention_backward`.

    Only the fields named in `wanted` are computed, and the others are None. With `float32`, the
    gradients are float32 whatever the inputs are. Without `has_all_keys`, k and v are only some of
    the keys that `out` and `lse` cover, and the result is their part of the gradients.
    """
    keywords = _borrow_keywords(q, options)
    sinks = options.get("sinks")
    q_extra, k_extra = options.get("qk_extra") or (None, None)
    inputs = {
        "q": q,
        "k": k,
        "v": v,
        "bias": options.get("bias"),
        "sinks": None if sinks is None else as_floats(sinks, "sinks", q),
        "q_extra": q_extra,
        "k_extra": k_extra,
    }
    gradients = [
        _Gradient(like, name, "float32" if float32 else None)
        if like is not None and (wanted is None or name in wanted)
        else None
        for name, like in inputs.items()
    ]
    _native.attention_backward(
        borrow(q, "q"),
        borrow(k, "k"),
        borrow(v, "v"),
        *keywords,
        borrow(out, "out"),
        borrow(lse, "lse"),
        borrow(d_out, "d_out"),
        None if d_lse is None else borrow(d_lse, "d_lse"),
        [gradient and gradient.borrowed for gradient in gradients],
        has_all_keys,
    )
    return Gradients(*[gradient and gradient.publish() for gradient in gradients])


def merge_gradients(
    outs: Sequence[Array], lses: Sequence[Array], d_out: Array, d_lse: Array | None
) -> tuple[list[Array], list[Array]]:
    """Returns the gradients of the `outs` and of the `lses` that `merge` has accepted."""
    d_outs = [_Gradient(out, "outs") for out in outs]
    d_lses = [_Gradient(lse, "lses") for lse in lses]
    _native.merge_backward(
        [borrow(out, "outs") for out in outs],
        [borrow(lse, "lses") for lse in lses],
        borrow(d_out, "d_out"),
        None if d_lse is None else borrow(d_lse, "d_lse"),
        [gradient.borrowed for gradient in d_outs],
        [gradient.borrowed for gradient in d_lses],
    )
    return [each.publish() for each in d_outs], [each.publish() for each in d_lses]


def refuse_without_gradients(q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> None:
    """Raises if the call uses something that has no gradient.

    C++ refuses the same things in the backward pass. Autograd asks here, before the forward pass.
    """

    def refuse_if(is_used: bool, what: str) -> None:
        if is_used:
            raise ValueError(f"{what}, which has no gradient; expected a call that needs none")

    refuse_if(options.get("page_table") is not None, "page_table makes this a paged call")
    refuse_if(
        options.get("shared_prefix") is not None, "shared_prefix gives this call a shared prefix"
    )
    refuse_if(options.get("compute") == "int8", 'compute is "int8"')
    extra = options.get("qk_extra")
    operands = (q, k, v, *extra) if isinstance(extra, tuple | list) else (q, k, v)
    for name, operand in zip(("q", "k", "v", "qk_extra[0]", "qk_extra[1]"), operands, strict=False):
        refuse_if(isinstance(operand, Quantized), f"{name} is a quantised operand")
        refuse_if(is_on_gpu(operand), f"{name} is a CUDA tensor")


class _Gradient:
    """A new array for the gradient of `like`, with its library and shape."""

    def __init__(self, like: Array, name: str, dtype: str | None = None) -> None:
        self._like = like
        self._kind = kind_of(like.__class__)
        shape, _ = _native.describe(self._kind.borrow(like, name), name)
        self._memory, self.borrowed = self._kind.allocate(like, shape, dtype)

    def publish(self) -> Array:
        return self._kind.publish(self._memory, self._like)
