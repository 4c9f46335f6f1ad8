"""The forward pass of `npu_fusion_attention`."""

from typing import Any

import torch
from torch import Tensor

from splitcore._graphs import outside_graphs
from splitcore._mask import Mask
from splitcore._numbers import integer, real
from splitcore.compat._npu import masks, templates
from splitcore.compat._npu.checks import (
    HALF_DTYPES,
    check_choice,
    check_shape,
    check_tensor,
    refuse_dropout,
    refuse_given,
    warn_of_limit,
)
from splitcore.compat._npu.kernel_call import KernelCall
from splitcore.compat._npu.layouts import Storage, allocate, check_rank, tokens_first
from splitcore.compat._npu.lengths import Batch, check_count, lengths_of_totals, non_negative

_REPEATS = 8  # Ascend repeats each row's softmax_max and softmax_sum this many times.
# The softmax_max of a row that sees no key. It is finite, so that a caller who merges results by
# their statistics never subtracts one infinity from another.
_EMPTY_MAX = torch.finfo(torch.float32).min


@outside_graphs
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = masks.INF,
    next_tockens: int = masks.INF,
    inner_precise: int = 0,
    prefix: list[int] | None = None,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Ascend's attention for training, forward only and without dropout.

    Returns (out, softmax_max, softmax_sum, an empty tensor, seed, offset, 0).

    A score is scale * (q.k + pse), so the bias is scaled too. Without `atten_mask`, the sparse mode
    and the window are ignored. "tockens" is Ascend's own spelling.
    """
    refuse_dropout("keep_prob", keep_prob, 1)
    refuse_given("because dropout is not offered", dropout_mask=dropout_mask)
    refuse_given("because the device does not support it", padding_mask=padding_mask)
    check_choice("input_layout", input_layout, ("BSH", "SBH", "BSND", "BNSD", "TND"))
    packed = input_layout == "TND"
    layouts = ("", "TND") if packed else ("",)
    check_choice("softmax_layout", softmax_layout, layouts, f"with {input_layout}")
    check_choice("sparse_mode", integer(sparse_mode, "sparse_mode"), range(9))
    check_choice("inner_precise", inner_precise, range(4))

    heads = integer(head_num, "head_num")
    q, k, v = _operands(query, key, value, heads, input_layout)
    if packed:
        batch = _packed_batch(actual_seq_qlen, actual_seq_kvlen, len(q), len(k))
    else:
        size, queries, keys = len(q), q.shape[1], k.shape[1]
        batch = Batch([queries] * size, [keys] * size, queries, keys)
    mask = None
    if atten_mask is not None:
        window = pre_tockens, next_tockens
        mask = _mask(sparse_mode, atten_mask, window, prefix, batch, heads, packed)
        if sparse_mode in (7, 8):
            refuse_given(f"in sparse_mode {sparse_mode}", pse=pse)
    if pse is not None:
        _check_bias(pse, q, batch, packed)
    if sink is not None:
        check_shape("sink", check_tensor("sink", sink, [torch.float32]), (heads,))

    out = allocate(Storage.of(input_layout, (*q.shape[:-1], v.shape[-1])).shape, q.dtype)
    rows = tokens_first("out", out, input_layout, heads)
    row_max, row_sum = statistics = q.new_zeros((2, *q.shape[:-1]), dtype=torch.float32)
    used, used_keys = (sum(batch.q_lens), sum(batch.kv_lens)) if packed else (len(q), len(k))
    rows[used:] = 0
    scale = real(scale, "scale")
    KernelCall(
        q[:used],
        k[:used_keys],
        v[:used_keys],
        mask,
        {
            "scale": scale,
            "bias": pse,
            "sinks": sink,
            "q_lens": batch.q_lens,
            "kv_lens": batch.kv_lens,
        },
        {"bias_scale": scale, "row_max": row_max[:used], "row_sum": row_sum[:used]},
    ).run(rows[:used])

    row_max.masked_fill_(row_sum == 0, _EMPTY_MAX)
    if not packed:
        statistics = statistics.transpose(2, 3)
    elif softmax_layout != "TND":
        # By default the shape is [T, N], but each sequence's values are stored head by head.
        parts = statistics.split([*batch.q_lens, len(q) - used], dim=1)
        statistics = torch.cat([part.mT.flatten(1) for part in parts], 1).view_as(statistics)
    maxima, sums = (
        each[..., None].expand(*each.shape, _REPEATS).contiguous() for each in statistics
    )
    return out, maxima, sums, q.new_empty(0), seed, offset, 0


def _operands(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str
) -> tuple[Tensor, Tensor, Tensor]:
    if heads < 1:
        raise ValueError(f"head_num is {heads}; expected 1 or more")
    check_tensor("query", query, (*HALF_DTYPES, torch.float32))
    q = tokens_first("query", query, layout, heads)
    check_rank("key", check_tensor("key", key, [q.dtype]), layout)
    width = q.shape[-1]
    kv_heads = key.shape[layout.index("N")] if "N" in layout else key.shape[-1] // max(width, 1)
    k = tokens_first("key", key, layout, max(kv_heads, 1))
    v = tokens_first("value", check_tensor("value", value, [q.dtype]), layout, k.shape[-2])
    check_choice("the first size of value", len(v), [len(k)])
    if not v.shape[-1] <= width <= 768 or heads > 256:
        warn_of_limit("take at most 256 heads, a D of at most 768, and no value wider than the key")
    return q, k, v


def _packed_batch(q_given: Any, kv_given: Any, queries: int, keys: int) -> Batch:
    """Reads the running totals of TND, in which trailing zeros mark unused sequences."""
    q_totals = non_negative("actual_seq_qlen", q_given)
    kv_totals = non_negative("actual_seq_kvlen", kv_given)
    check_count("actual_seq_kvlen", kv_totals, "actual_seq_qlen", q_totals)
    used = len(q_totals)
    while used > 1 and q_totals[used - 1] == kv_totals[used - 1] == 0:
        used -= 1
    unused = [0] * (len(q_totals) - used)
    return Batch.packed(
        lengths_of_totals("actual_seq_qlen", q_totals[:used], queries, bool(unused)) + unused,
        lengths_of_totals("actual_seq_kvlen", kv_totals[:used], keys, bool(unused)) + unused,
    )


def _check_bias(pse: Tensor, q: Tensor, batch: Batch, packed: bool) -> None:
    size, heads, rows, columns = batch.size, q.shape[-2], batch.rows, batch.columns
    shapes = (size, heads, rows, columns), (1, heads, rows, columns), (size, heads, 1, columns)
    check_shape("pse", check_tensor("pse", pse, [q.dtype]), *shapes)
    if packed:
        warn_of_limit("take pse with TND only in a compressed form, which is not offered here")


def _mask(
    mode: int,
    mask: Tensor,
    window: tuple[int, int],
    prefix: Any,
    batch: Batch,
    heads: int,
    packed: bool,
) -> Mask:
    check_tensor("atten_mask", mask, masks.MASK_DTYPES)
    if packed:
        check_choice("sparse_mode", mode, (0, 1, 2, 3, 4, 6, 7, 8), "with TND")
    else:
        check_choice("sparse_mode", mode, range(7), "with a padded layout")
    scores = batch.rows, batch.columns
    full = (batch.size, heads, *scores), (batch.size, 1, *scores), (1, 1, *scores)
    if mode in (5, 6):
        sizes = masks.checked_prefix(prefix, batch)
        if mode == 5:
            check_shape("atten_mask", mask, *full)
            templates.check_prefix_pattern(mask, sizes)
        else:
            templates.check_prefix_template(mask)
        return Mask(right=0, prefix=sizes)
    if mode in (0, 1):
        check_shape("atten_mask", mask, scores, *(() if packed else full))
    else:
        templates.check_triangle(mask)
    if mode in (7, 8):
        return masks.cut_sequence_mask(mode, *window, batch)
    return masks.plain_mask(mode, mask, *window)
