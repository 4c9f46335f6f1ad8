"""The functions `attention` and `merge`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, overload

from splitcore import _native
from splitcore._arrays import Array, ArrayT, borrow, kind_of
from splitcore._call import (
    AttentionKeywords,
    Compute,
    Lengths,
    Operand,
    attend,
    borrow_options,
    default_seed,
)
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask, borrow_mask
from splitcore._quantized import Layout
from splitcore._tensor_checks import GradientsNeeded

if TYPE_CHECKING:
    from typing_extensions import Unpack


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
) -> tuple[ArrayT, Any]: ...
@overload
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    return_lse: Literal[True],
    out: Array | None = None,
    out_dtype: Any = None,
    **keywords: "Unpack[AttentionKeywords]",
) -> tuple[Any, Any]: ...
@overload
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
    **keywords: "Unpack[AttentionKeywords]",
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
    dropout: float = 0.0,
    seed: int | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    out_dtype: Any = None,
) -> Any:
    """Computes softmax(scale * q.k + bias) v over the keys that `mask` leaves visible.

    The score matrix is never stored. PyTorch tensors on the CPU take part in autograd. The shapes
    below are those of the default layout.

    Args:
        q: [batch, q_heads, queries, head_dim].
        k: [batch, kv_heads, keys, head_dim]. q_heads must be a multiple of kv_heads.
        v: [batch, kv_heads, keys, v_dim]. q, k and v are arrays with any strides and one common
            dtype: float32, float16 or bfloat16. Any of them may instead be a `Quantized`.
        layout: the axis order: "bhsd", "bshd", or "thd" for sequences that are packed end to end
            as [tokens, heads, head_dim]. "thd" needs `q_lens` and `kv_lens`.
        scale: multiplies the dot product. Defaults to 1 / sqrt(head_dim), where head_dim includes
            any `qk_extra`.
        mask: which keys each query sees. By default, it sees all keys of its sequence.
        bias: added to the scores. It broadcasts to [batch, q_heads, queries, keys], and -inf hides
            a key.
        softcap: turns each score into softcap * tanh(score / softcap), before the bias is added.
        alibi_slopes: [q_heads] or [batch, q_heads]. The slope times the distance between the query
            and the key is subtracted from each score.
        sinks: [q_heads]. exp(sink) is added to the softmax denominator of each of a head's rows.
        q_lens, kv_lens: the number of queries and of keys in use in each sequence.
        q_starts, kv_starts: each sequence's first slot in use, for left padding.
        page_table: [batch, pages], the ids of each sequence's pages. k and v are then pools of
            pages, and `kv_lens` is required.
        shared_prefix: (k, v) with a batch size of 1, which come before every sequence's own keys.
        qk_extra: (q, k) for a second part of the dot product, such as MLA's rotated part.
        batch_invariant: makes each sequence's result the same, bit for bit, whatever the rest of
            the batch, the paging and the thread count are.
        compute: "exact" or "int8". In long prefill, "int8" does the matrix products in 8-bit
            integers, which is faster but approximate.
        dropout: the probability of zeroing each weight after the softmax. The other weights are
            divided by 1 - dropout.
        seed: decides which weights drop. For PyTorch tensors, it defaults to one that is drawn from
            PyTorch's generator. Other arrays need a seed.
        return_lse: also return the log-sum-exp, the natural log of each row's softmax denominator.
        out: an array to write the result to. It must not overlap an input.
        out_dtype: the inputs' dtype (the default) or float32. If q, k and v are all quantised, it
            may also be float16 or bfloat16, and defaults to float32.

    Returns:
        The result, [batch, q_heads, queries, v_dim], as an array of q's library. With
        `return_lse`, the pair (out, lse), where lse is float32 [batch, q_heads, queries]. A row
        that sees no key is 0, and its lse is -inf, or its sink if it has one.
    """
    if seed is None and dropout:
        seed = default_seed(q, dropout)
    # Borrowing a tensor finds out whether it needs gradients, so inference pays for no other test.
    try:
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
            dropout,
            seed,
        )
        native_mask = None if mask is None else borrow_mask(mask)
        return attend(
            q, k, v, layout, options, native_mask, return_lse, out, out_dtype, bool(batch_invariant)
        )
    except GradientsNeeded:
        pass
    from splitcore._torch import autograd

    keywords = {
        "layout": layout,
        "mask": mask,
        "scale": scale,
        "bias": bias,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "q_starts": q_starts,
        "kv_starts": kv_starts,
        "page_table": page_table,
        "shared_prefix": shared_prefix,
        "qk_extra": qk_extra,
        "compute": compute,
        "dropout": dropout,
        "seed": seed,
        "batch_invariant": batch_invariant,
        "return_lse": return_lse,
        "out": out,
        "out_dtype": out_dtype,
    }
    return autograd.attention(q, k, v, keywords)


@outside_graphs
def merge(outs: Iterable[ArrayT], lses: Iterable[Array]) -> tuple[ArrayT, Any]:
    """Merges results of `attention` over disjoint sets of keys into the result over all of them.

    Args:
        outs: one or more results, all with the same shape and dtype.
        lses: the float32 log-sum-exp of each result, as `return_lse=True` gives it. An infinite
            entry marks a row that saw no key.

    Returns:
        The merged (out, lse), with the shapes of `outs[0]` and `lses[0]`.
    """
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} entries and lses {len(lses)}; expected as many, and at least 1"
        )
    try:
        borrowed_outs = [borrow(part, f"outs[{index}]") for index, part in enumerate(outs)]
        borrowed_lses = [borrow(part, f"lses[{index}]") for index, part in enumerate(lses)]
    except GradientsNeeded:
        pass
    else:
        first: Array = outs[0]
        kind = kind_of(first.__class__)
        out, lse = _native.merge(
            borrowed_outs, borrowed_lses, kind.allocate, first, kind.stream(first)
        )
        return kind.publish(out, first), kind.publish(lse, first)
    from splitcore._torch import autograd

    merged: tuple[Any, Any] = autograd.merge(outs, lses)
    return merged
