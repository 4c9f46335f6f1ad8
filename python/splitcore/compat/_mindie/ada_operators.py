"""The two operators of the sparse type "ada_bsa": one chooses blocks, and the other attends.

They exchange two tensors. The mask is int8 [batch, heads, rows, columns rounded up to 32], in which
1 keeps a block. The count table is int32 [batch, heads, rows], with each row's number of blocks.
"""

import math

import torch
from torch import Tensor

from splitcore._arrays import checked_tensor
from splitcore._graphs import outside_graphs
from splitcore._mask import Mask
from splitcore._numbers import integer, real
from splitcore.compat._mindie.ada_estimate import ChoiceRule, block_masses
from splitcore.compat._mindie.operands import attend, half_operand, positive
from splitcore.compat._npu.checks import AtLeast, check_choice, check_shape, check_tensor
from splitcore.compat._npu.lengths import plain_lengths

_LAYOUTS = ("BNSD", "BSND", "BSH")
_COLUMN_MULTIPLE = 32
_NO_WINDOW = 214748647  # MindIE-SD's default, which is not 2^31 - 1.


@outside_graphs
def sparse_block_estimate(
    query: Tensor,
    key: Tensor,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
    input_layout: str = "BNSD",
    stride: int = 8,
    sparse_size: int = 128,
    num_heads: int = 1,
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    threshold: float = 1.0,
    causal: bool = False,
    keep_sink: bool = True,
    keep_recent: bool = True,
    row_sparse: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses blocks for `ada_block_sparse_attention`. Returns (mask, count table).

    A row keeps its largest blocks until they hold `threshold` of its estimated attention, or are
    `row_sparse` of its blocks. `scale_value` multiplies a sum of `stride` dot products, so it is
    usually attention's scale divided by `stride`.
    """
    heads, kv_heads = _check_heads(input_layout, num_heads, num_key_value_heads)
    q = half_operand("query", query, input_layout, heads)
    k = half_operand("key", key, input_layout, kv_heads)
    check_tensor("key", key, [query.dtype])
    if (len(k), k.shape[3]) != (len(q), q.shape[3]):
        raise ValueError(
            f"key has B = {len(k)} and D = {k.shape[3]}; expected query's {len(q)} and {q.shape[3]}"
        )
    size, stride = positive("sparse_size", sparse_size), positive("stride", stride)
    if size % stride:
        raise ValueError(f"sparse_size is {size}; expected a multiple of the stride, {stride}")
    scale = real(scale_value, "scale_value")
    if not math.isfinite(scale):
        raise ValueError(f"scale_value is {scale}; expected a finite number")
    rule = ChoiceRule(
        _non_negative_real("threshold", threshold),
        _non_negative_real("row_sparse", row_sparse),
        bool(causal),
        bool(keep_sink),
        bool(keep_recent),
    )
    q, k = checked_tensor(q.detach(), "query"), checked_tensor(k.detach(), "key")
    q_lens, kv_lens = _both_lengths(q, k, actual_seq_lengths, actual_seq_lengths_kv)

    rows, columns = math.ceil(q.shape[1] / size), math.ceil(k.shape[1] / size)
    padded_columns = math.ceil(columns / _COLUMN_MULTIPLE) * _COLUMN_MULTIPLE
    mask = q.new_zeros((len(q), heads, rows, padded_columns), dtype=torch.int8)
    for sequence, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True)):
        if queries and keys:
            own_q, own_k = q[sequence, :queries], k[sequence, :keys]
            kept = rule.choose(block_masses(own_q, own_k, size, stride, scale, rule.causal))
            mask[sequence, :, : kept.shape[1], : kept.shape[2]] = kept
    return mask, mask.sum(-1, dtype=torch.int32)


@outside_graphs
def ada_block_sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_mask: Tensor,
    sparse_count_table: Tensor,
    input_layout: str = "BNSD",
    sparse_size: int = 128,
    num_heads: int = 1,
    num_key_value_heads: int = 1,
    scale_value: float = 1.0,
    causal: bool = False,
    inner_precise: int = 1,
    pre_tokens: int = _NO_WINDOW,
    next_tokens: int = _NO_WINDOW,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
) -> Tensor:
    """Attention over the blocks that `sparse_mask` keeps. A row of blocks with none gives zeros.

    A row uses only as many of its blocks, from the first on, as `sparse_count_table` says. `causal`
    is aligned at the top left. `inner_precise` changes nothing, and a window is refused.
    """
    heads, kv_heads = _check_heads(input_layout, num_heads, num_key_value_heads)
    q = half_operand("query", query, input_layout, heads)
    k = half_operand("key", key, input_layout, kv_heads)
    v = half_operand("value", value, input_layout, kv_heads)
    size = positive("sparse_size", sparse_size)
    _refuse_window("pre_tokens", pre_tokens, q.shape[1])
    if next_tokens != 0:  # 0 is the default in the operator's schema, with or without `causal`.
        _refuse_window("next_tokens", next_tokens, k.shape[1])
    q_lens, kv_lens = _both_lengths(q, k, actual_seq_lengths, actual_seq_lengths_kv)
    shape = (len(q), heads, math.ceil(q.shape[1] / size), math.ceil(k.shape[1] / size))
    mask = Mask(
        right=0 if causal else None,
        align="top_left",
        blocks=_counted_blocks(sparse_mask, sparse_count_table, shape),
        block_size=size,
    )
    return attend(q, k, v, input_layout, mask, scale=scale_value, q_lens=q_lens, kv_lens=kv_lens)


def _check_heads(layout: str, num_heads: int, num_key_value_heads: int) -> tuple[int, int]:
    """Checks the layout and the head counts. Returns the numbers of query heads and KV heads."""
    check_choice("input_layout", layout, _LAYOUTS)
    heads = positive("num_heads", num_heads)
    kv_heads = positive("num_key_value_heads", num_key_value_heads)
    if heads % kv_heads:
        raise ValueError(f"num_heads is {heads}; expected a multiple of the {kv_heads} KV heads")
    return heads, kv_heads


def _both_lengths(
    q: Tensor, k: Tensor, q_lens: list[int] | None, kv_lens: list[int] | None
) -> tuple[list[int], list[int]]:
    return (
        plain_lengths("actual_seq_lengths", q_lens, len(q), q.shape[1]),
        plain_lengths("actual_seq_lengths_kv", kv_lens, len(q), k.shape[1]),
    )


def _non_negative_real(name: str, value: float) -> float:
    number = real(value, name)
    if not number >= 0:
        raise ValueError(f"{name} is {number}; expected 0 or more")
    return number


def _refuse_window(name: str, value: int, tokens: int) -> None:
    if integer(value, name) < min(tokens, _NO_WINDOW):
        raise ValueError(f"{name} is {value}; expected at least {tokens}, as no window is offered")


def _counted_blocks(mask: Tensor, counts: Tensor, shape: tuple[int, int, int, int]) -> Tensor:
    """Checks the mask and the count table, and returns the blocks in use as booleans of `shape`."""
    check_tensor("sparse_mask", mask, [torch.int8])
    check_shape("sparse_mask", mask, (*shape[:3], AtLeast(shape[3])))
    check_tensor("sparse_count_table", counts, [torch.int32])
    check_shape("sparse_count_table", counts, shape[:3])
    kept = checked_tensor(mask, "sparse_mask")[..., : shape[3]] != 0
    available = kept.sum(-1)
    is_wrong = (checked_tensor(counts, "sparse_count_table") < 0) | (counts > available)
    if is_wrong.any():
        row = tuple(is_wrong.nonzero()[0].tolist())
        raise ValueError(
            f"sparse_count_table{list(row)} is {int(counts[row])}; expected 0 to the "
            f"{int(available[row])} blocks that sparse_mask keeps in that row"
        )
    return kept & (kept.cumsum(-1, dtype=torch.int32) <= counts[..., None])
