from collections.abc import Iterable
from typing import Any, Literal

from splitcore import _native
from splitcore._arrays import Array, kind_of, lend
from splitcore._call import Lengths, evaluate
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask, lend_mask
from splitcore._quantized import Layout, Quantized


@outside_graphs
def attention(
    q: Array | Quantized,
    k: Array | Quantized,
    v: Array | Quantized,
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
    shared_prefix: tuple[Array | Quantized, Array | Quantized] | None = None,
    qk_extra: tuple[Array | Quantized, Array | Quantized] | None = None,
    batch_invariant: bool = False,
    compute: Literal["exact", "int8"] = "exact",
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
    options: dict[str, Any] = {} if compute == "exact" else {"compute": compute}
    # Small calls mostly have no options, and would notice the microsecond.
    if not (scale is bias is softcap is alibi_slopes is sinks is None):
        options.update(
            scale=scale, bias=bias, softcap=softcap, alibi_slopes=alibi_slopes, sinks=sinks
        )
    if not (q_lens is kv_lens is q_starts is kv_starts is None):
        options.update(q_lens=q_lens, kv_lens=kv_lens, q_starts=q_starts, kv_starts=kv_starts)
    if not (page_table is shared_prefix is qk_extra is None):
        options.update(page_table=page_table, shared_prefix=shared_prefix, qk_extra=qk_extra)

    def run(call: _native.Call) -> None:
        call.attend(None if mask is None else lend_mask(mask), bool(batch_invariant))

    return evaluate(run, q, k, v, options, layout, return_lse, out, out_dtype)


@outside_graphs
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
        kind.stream(first),
    )
    return kind.publish(out, first), kind.publish(lse, first)
