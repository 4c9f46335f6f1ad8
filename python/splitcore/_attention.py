"""The functions `attention` and `merge`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

from splitcore import _native
from splitcore._arrays import Array, ArrayT, borrow, kind_of
from splitcore._call import Compute, Lengths, Operand, RunKeywords, attend, borrow_options
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask, borrow_mask
from splitcore._quantized import Layout, Quantized

if TYPE_CHECKING:
    from typing_extensions import Unpack


class AttentionKeywords(RunKeywords, total=False):
    """The keywords of `attention` other than `return_lse`, for its overloads."""

    mask: Mask | None
    batch_invariant: bool


@overload
def attention(
    q: Quantized,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[False] = False,
    **keywords: "Unpack[AttentionKeywords]",
) -> Any: ...
@overload
def attention(
    q: Quantized,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[True],
    **keywords: "Unpack[AttentionKeywords]",
) -> tuple[Any, Any]: ...
@overload
def attention(
    q: ArrayT,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[False] = False,
    **keywords: "Unpack[AttentionKeywords]",
) -> ArrayT: ...
@overload
def attention(
    q: ArrayT,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[True],
    **keywords: "Unpack[AttentionKeywords]",
) -> tuple[ArrayT, ArrayT]: ...
@overload
def attention(
    q: Operand, k: Operand, v: Operand, *, return_lse: bool, **keywords: "Unpack[AttentionKeywords]"
) -> Any: ...
@outside_graphs
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    layout: Layout = "bhsd",
    scale: float | None = None,
    mask: Mask | None = None,
    bias: Array | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    q_lens: Lengths | None = None,
    kv_lens: Lengths | None = None,
    q_starts: Lengths | None = None,
    kv_starts: Lengths | None = None,
    page_table: Array | None = None,
    shared_prefix: tuple[Operand, Operand] | None = None,
    qk_extra: tuple[Operand, Operand] | None = None,
    batch_invariant: bool = False,
    compute: Compute = "exact",
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Any:
    """softmax(scale * q.k + bias) v over the keys that `mask` leaves visible.

    Args:
        q, k, v: float32, float16 or bfloat16 arrays with any strides, or `Quantized`. q may have
            any multiple of k's heads, and v a width of its own.
        layout: "bhsd", "bshd", or packed "thd", which needs both lists of lengths.
        scale: by default 1 / sqrt(length of the dot product).
        bias: broadcasts to [batch, q_heads, queries, keys]; -inf hides a key.
        softcap: scores become softcap * tanh(score / softcap), before the bias.
        alibi_slopes: [heads] or [batch, heads]; slope * distance is taken from each score.
        sinks: [heads]; exp(sink) joins each row's denominator.
        q_lens, kv_lens: the tokens in use in each sequence.
        q_starts, kv_starts: the first slot in use, for left padding.
        page_table: [batch, pages]; k and v are then pools of pages, and `kv_lens` is needed.
        shared_prefix: (k, v) of batch 1, placed before every sequence's keys.
        qk_extra: (q, k) for a second part of the dot product, such as MLA's rotated part.
        batch_invariant: a sequence's bits then do not depend on batch, paging or thread count.
        compute: "int8" takes long prefill's products on integers: faster, and approximate.
        return_lse: also return the float32 log of each row's softmax denominator.
        out: where to write the result.
        out_dtype: q's dtype (the default) or float32.

    Returns:
        An array of q's kind, or (out, lse). A row that sees no key is 0, with lse -inf.
    """
    options = borrow_options(
        q,
        scale,
        bias,
        softcap,
        alibi_slopes,
        sinks,
        q_lens,
        kv_lens,
        q_starts,
        kv_starts,
        page_table,
        shared_prefix,
        qk_extra,
        compute,
    )
    borrowed_mask = None if mask is None else borrow_mask(mask)
    return attend(
        q, k, v, layout, options, borrowed_mask, return_lse, out, out_dtype, bool(batch_invariant)
    )


@outside_graphs
def merge(outs: Iterable[ArrayT], lses: Iterable[Array]) -> tuple[ArrayT, ArrayT]:
    """Joins results of `attention` over disjoint sets of keys into (out, lse) over all of them."""
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} entries and lses {len(lses)}; expected as many, and at least 1"
        )
    first: Array = outs[0]
    kind = kind_of(first.__class__)
    out, lse = _native.merge(
        [borrow(part, f"outs[{index}]") for index, part in enumerate(outs)],
        [borrow(part, f"lses[{index}]") for index, part in enumerate(lses)],
        kind.allocate,
        first,
        kind.stream(first),
    )
    return kind.publish(out, first), kind.publish(lse, first)
