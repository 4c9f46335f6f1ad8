"""`attention` and `merge` in plain PyTorch, which autograd can differentiate to any order.

They store the score matrix, and serve only the backward passes that the kernels cannot. The
arguments have already passed the checks of a forward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from splitcore import _native
from splitcore._mask import Mask, PartialBlockMask, as_block_pair
from splitcore._torch.saved_call import Options


class _Sequence(NamedTuple):
    """A sequence's number in the batch, and the slots of its queries and of its keys."""

    number: int
    rows: range
    columns: range


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the (out, lse) of `attention(q, k, v, **options)`, with `out` in `dtype`."""
    q, k, v = q.float(), k.float(), v.float()
    if "qk_extra" in options:
        q_extra, k_extra = options["qk_extra"]
        q = torch.cat([q, q_extra.float()], -1)
        k = torch.cat([k, k_extra.float().expand(*k.shape[:-1], -1)], -1)
    layout = options.get("layout", "bhsd")
    if layout == "thd":
        out, lse = _attend_packed(q, k, v, options)
    elif layout == "bshd":
        results = _attend_padded(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), options)
        out, lse = (x.transpose(1, 2) for x in results)
    else:
        out, lse = _attend_padded(q, k, v, options)
    return out.to(dtype), lse


def plain_merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the (out, lse) of `merge(outs, lses)`."""
    scores = torch.stack(list(lses), -1)
    is_empty = scores.isinf()
    weights, lse = _softmax(scores.masked_fill(is_empty, -torch.inf))
    values = torch.stack(list(outs), -2).float().masked_fill(is_empty[..., None], 0)
    return (weights[..., None] * values).sum(-2).to(outs[0].dtype), lse


def _attend_padded(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Attention over [batch, heads, tokens, width], for all sequences at once."""
    rows = _slots(options.get("q_starts"), options.get("q_lens"), q)
    columns = _slots(options.get("kv_starts"), options.get("kv_lens"), k)
    sequences = [_Sequence(*each) for each in zip(range(len(q)), rows, columns, strict=True)]
    return _attend(q, k, v, sequences, options)


def _slots(starts: list[int] | None, lens: list[int] | None, x: Tensor) -> list[range]:
    return [
        range(start, x.shape[2] if lens is None else start + lens[number])
        for number, start in enumerate(starts or [0] * len(x))
    ]


def _attend_packed(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Attention over [tokens, heads, width], one sequence at a time, so that none is padded."""
    q_lens, kv_lens = options["q_lens"], options["kv_lens"]
    if not q_lens:  # With no sequences, the tensors are empty.
        return q.new_zeros(*q.shape[:2], v.shape[-1]), q.new_zeros(q.shape[:2])
    qs, ks, vs = (
        x.transpose(0, 1)[None].split(lens, 2)
        for x, lens in ((q, q_lens), (k, kv_lens), (v, kv_lens))
    )
    sequences = [
        _Sequence(number, range(queries), range(keys))
        for number, (queries, keys) in enumerate(zip(q_lens, kv_lens, strict=True))
    ]
    results = [
        _attend(qs[each.number], ks[each.number], vs[each.number], [each], options)
        for each in sequences
    ]
    out, lse = (torch.cat(parts, 2)[0].transpose(0, 1) for parts in zip(*results, strict=True))
    return out, lse


def _attend(
    q: Tensor, k: Tensor, v: Tensor, sequences: list[_Sequence], options: Options
) -> tuple[Tensor, Tensor]:
    """Attention over [len(sequences), heads, tokens, width], for consecutive sequences."""
    batch, heads, queries, width = q.shape
    shape = (batch, heads, queries, k.shape[2])
    first = sequences[0].number if sequences else 0

    def own_part(x: Tensor) -> Tensor:
        """Returns the part of a `bias` or a `keep` that belongs to these sequences."""
        x = x[(None,) * (4 - x.ndim)]
        return x[
            slice(first, first + batch) if len(x) > 1 else slice(None), :, :queries, : shape[3]
        ]

    mask = options.get("mask") or Mask()
    seen = _by_slot([_visible(mask, each) for each in sequences], sequences, shape, q)
    bias = None if options["bias"] is None else own_part(options["bias"])
    if mask.keep is not None:
        seen = seen & own_part(mask.keep)
    if mask.blocks is not None:
        seen = seen & own_part(_kept_by_blocks(mask, heads, queries, shape[3]))
    if bias is not None:
        seen = seen & (bias != -torch.inf)

    # Unused queries and keys become 0, so that a NaN in them reaches no gradient.
    sees_keys, is_seen = seen.any(3)[..., None], seen.any(2)[..., None]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1).where(is_seen, 0) for x in (k, v))
    scores = q.where(sees_keys, 0) @ k.mT * options.get("scale", width**-0.5)
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if bias is not None:
        scores = scores + bias.float()
    if options["alibi_slopes"] is not None:
        distances = _by_slot([_distances(mask, each) for each in sequences], sequences, shape, q)
        scores = scores - own_part(options["alibi_slopes"].float()[..., None, None]) * distances

    sinks = q.new_full((batch, heads, queries, 1), -torch.inf)
    if options["sinks"] is not None:
        in_use = [[row in each.rows for row in range(queries)] for each in sequences]
        is_row = q.new_tensor(in_use, dtype=torch.bool).view(batch, 1, queries, 1)
        sinks = options["sinks"].float().view(-1, 1, 1).where(is_row, sinks)
    weights, lse = _softmax(torch.cat([scores.where(seen, -torch.inf), sinks], -1))
    weights = weights[..., :-1]
    if dropout := options.get("dropout"):
        kept = [_kept(dropout, options["seed"], heads, each) for each in sequences]
        weights = weights * _by_slot(kept, sequences, shape, q) / (1 - dropout)
    return (weights @ v).where(sees_keys, 0), lse


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the softmax and the log-sum-exp of the last axis. A row of -inf gives 0 and -inf."""
    top = scores.detach().amax(-1, keepdim=True)
    is_empty = top == -torch.inf
    weights = (scores - top.masked_fill(is_empty, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    return weights / total, (top + total.log()).masked_fill(is_empty, -torch.inf)[..., 0]


def _by_slot(
    blocks: list[Tensor], sequences: list[_Sequence], shape: Sequence[int], like: Tensor
) -> Tensor:
    """Puts each sequence's [1 or heads, queries, keys] block at its slots, among zeros."""
    heads, dtype = (len(blocks[0]), blocks[0].dtype) if blocks else (1, torch.bool)
    whole = like.new_zeros((shape[0], heads, *shape[2:]), dtype=dtype)
    for part, block, (_, rows, columns) in zip(whole, blocks, sequences, strict=True):
        part[:, rows.start : rows.stop, columns.start : columns.stop] = block
    return whole


def _field(mask: Mask, name: str, sequence: _Sequence) -> Any:
    value = getattr(mask, name)
    return value[sequence.number if len(value) > 1 else 0] if type(value) is tuple else value


def _diagonals(mask: Mask, sequence: _Sequence) -> tuple[Tensor, int]:
    """Returns j - i for each query i and key j, as [1, queries, keys], and query 0's position."""
    queries, keys = len(sequence.rows), len(sequence.columns)
    ahead = torch.arange(keys, device="cpu") - torch.arange(queries, device="cpu")[:, None]
    shift = keys - queries if mask.align == "bottom_right" else 0
    return ahead[None], _field(mask, "offset", sequence) + shift


def _visible(mask: Mask, sequence: _Sequence) -> Tensor:
    """Returns which keys each query sees, apart from `keep` and `blocks`, as [1, queries, keys]."""
    ahead, position = _diagonals(mask, sequence)
    _, queries, keys = ahead.shape
    left, right = _field(mask, "left", sequence), _field(mask, "right", sequence)
    # The bounds are clipped as Python's integers, since they may not fit in 64 bits.
    lowest = -queries if left is None else min(max(position - left, -queries), keys)
    highest = keys if right is None else min(max(position + right, -queries), keys)
    seen = (lowest <= ahead) & (ahead <= highest)
    seen[..., : max(_field(mask, "prefix", sequence), 0)] = True
    if mask.tree is not None:
        tree = mask.tree[sequence.number if len(mask.tree) > 1 else 0]
        drafted = min(queries, keys)
        seen[..., keys - drafted :] &= tree[:queries, queries - drafted : queries]
    return seen


def _kept_by_blocks(mask: Mask, heads: int, queries: int, keys: int) -> Tensor:
    """Returns the dense mask that `mask.blocks` stands for, with any masks of partial blocks."""
    block_queries, block_keys = as_block_pair(mask.block_size or 1)
    query, key = torch.arange(queries, device="cpu")[:, None], torch.arange(keys, device="cpu")

    def by_token(of_blocks: Any) -> Tensor:
        x: Tensor = of_blocks[(None,) * (4 - of_blocks.ndim)]
        rows = (query // block_queries).clamp(max=x.shape[2] - 1)  # An axis of 1 broadcasts.
        x = x[:, :, rows, (key // block_keys).clamp(max=x.shape[3] - 1)]
        return x if x.shape[1] == 1 else x.repeat_interleave(heads // x.shape[1], 1)

    kept = by_token(mask.blocks)
    if not isinstance(mask, PartialBlockMask) or mask.partial_masks is None:
        return kept
    index = by_token(mask.partial_index)
    shown: Tensor = mask.partial_masks[index, query % block_queries, key % block_keys]
    return kept & (shown | (index < 0))


def _distances(mask: Mask, sequence: _Sequence) -> Tensor:
    ahead, position = _diagonals(mask, sequence)
    return (ahead.float() - float(position)).abs()


def _kept(dropout: float, seed: int, heads: int, sequence: _Sequence) -> Tensor:
    number, rows, columns = sequence
    kept = _native.kept_weights(dropout, seed, number, heads, len(rows), len(columns))
    return torch.from_numpy(kept)
