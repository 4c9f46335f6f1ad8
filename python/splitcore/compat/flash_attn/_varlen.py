"""The operator behind `flash_attn_varlen_func`.

The values of `cu_seqlens` are read inside the operator, so a compiled graph need not read them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._attention import attention
from splitcore._mask import Mask
from splitcore._torch.ops import allocate_out_and_lse, define
from splitcore.compat.flash_attn._conventions import read_cu_seqlens


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
) -> Any:
    """Returns (out, lse) for all of q. Queries outside `cu_seqlens_q` get 0, with lse -inf."""
    is_paged = block_table is not None
    rows, q_lens = read_cu_seqlens(cu_seqlens_q, "cu_seqlens_q", len(q))
    keys, kv_lens = read_cu_seqlens(cu_seqlens_k, "cu_seqlens_k", None if is_paged else len(k))
    if len(kv_lens) != len(q_lens):
        raise ValueError(
            f"cu_seqlens_k has {len(cu_seqlens_k)} entries; expected {len(cu_seqlens_q)}, "
            "as cu_seqlens_q has"
        )
    out, lse = attention(
        _slice_tokens(q, rows),
        k if is_paged else _slice_tokens(k, keys),
        v if is_paged else _slice_tokens(v, keys),
        layout="thd",
        q_lens=q_lens,
        kv_lens=kv_lens,
        page_table=block_table,
        mask=Mask(left, right),
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        return_lse=True,
    )
    if len(out) == len(q):
        return out, lse
    unused = (rows.start, len(q) - rows.stop)
    return pad(out, (0, 0, 0, 0, *unused)), pad(lse, (0, 0, *unused), value=-torch.inf)


def _slice_tokens(x: Tensor, tokens: slice) -> Tensor:
    """Returns `x[tokens]`, or x itself if that is all of it, since a view slows a small call."""
    return x if tokens == slice(0, x.shape[0]) else x[tokens]


varlen_operator = define(
    "_flash_attn_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
    "Tensor? block_table, SymInt? left, SymInt? right, float? scale, float? softcap, "
    "Tensor? alibi_slopes) -> (Tensor, Tensor)",
    _attend,
    lambda q, k, v, *options: allocate_out_and_lse(q, v),
)
