from collections.abc import Iterable
from typing import Any

from splitcore import _native
from splitcore._arrays import Array, kind_of, lend
from splitcore._call import Layout, Lengths, evaluate
from splitcore._mask import Mask, lend_mask


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: Layout = "bhsd",
    scale: float | None = None,
    mask: Mask | None = None,
    bias: Array | None = None,
    q_lens: Lengths | None = None,
    kv_lens: Lengths | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Any:
    """softmax(scale * q.k + bias) v over the keys that `mask` leaves visible.

    Args:
        q, k, v: float32, float16 or bfloat16 arrays with any strides. q may have any multiple of
            k's heads, and v a width of its own.
        layout: "bhsd", "bshd", or packed "thd", which needs both lists of lengths.
        scale: by default 1 / sqrt(width of q).
        bias: broadcasts to [batch, q_heads, queries, keys]; -inf hides a key.
        q_lens, kv_lens: the tokens in use in each sequence.
        return_lse: also return the float32 log of each row's softmax denominator.
        out: where to write the result.
        out_dtype: q's dtype (the default) or float32.

    Returns:
        An array of q's kind, or (out, lse). A row that sees no key is 0, with lse -inf.
    """
    mask_loan = lend_mask(mask)
    return evaluate(
        lambda call: call.attend(mask_loan),
        q,
        k,
        v,
        layout=layout,
        scale=scale,
        bias=bias,
        q_lens=q_lens,
        kv_lens=kv_lens,
        return_lse=return_lse,
        out=out,
        out_dtype=out_dtype,
    )


def merge(outs: Iterable[Array], lses: Iterable[Array]) -> tuple[Array, Array]:
    """Joins results of `attention` over disjoint sets of keys into (out, lse) over all of them."""
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} entries and lses {len(lses)}; expected as many, and at least 1"
        )
    first = outs[0]
    kind = kind_of(first.__class__)
    shape = _native.describe(lend(first, "outs[0]"), "outs[0]")[0]
    out, out_loan = kind.allocate(first, shape, None)
    lse, lse_loan = kind.allocate(first, shape[:-1], "float32")
    _native.merge(
        [lend(part, f"outs[{index}]") for index, part in enumerate(outs)],
        [lend(part, f"lses[{index}]") for index, part in enumerate(lses)],
        out_loan,
        lse_loan,
    )
    return kind.publish(out, first), kind.publish(lse, first)
