"""The operator behind `flash_attn_varlen_func`.

The values of `cu_seqlens` are read inside the operator, so a compiled graph need not read them.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._backward import Gradients, gradients_of
from splitcore._mask import Mask
from splitcore._torch.autograd import drop_in_attention
from splitcore._torch.define_attention import Results, define_attention, read_seed
from splitcore._torch.saved_call import Options
from splitcore.compat.flash_attn._conventions import read_cu_seqlens


def _read_call(
    q: Tensor,
    k: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    page_table: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
) -> tuple[slice, slice, Options]:
    """Returns the parts of q and of k that are in use, and the keywords of `attention` for them."""
    is_paged = page_table is not None
    rows, q_lens = read_cu_seqlens(cu_seqlens_q, "cu_seqlens_q", len(q))
    keys, kv_lens = read_cu_seqlens(cu_seqlens_k, "cu_seqlens_k", None if is_paged else len(k))
    if len(kv_lens) != len(q_lens):
        raise ValueError(
            f"cu_seqlens_k has {len(cu_seqlens_k)} entries; expected {len(cu_seqlens_q)}, "
            "as cu_seqlens_q has"
        )
    options = {
        "layout": "thd",
        "q_lens": q_lens,
        "kv_lens": kv_lens,
        "page_table": page_table,
        "mask": Mask(left, right),
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "dropout": dropout,
        "seed": read_seed(seed),
    }
    return rows, keys, options


def _attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Returns (out, lse) for all of q. Queries outside `cu_seqlens_q` get 0, with lse -inf."""
    rows, keys, options = _read_call(q, k, *rest)
    if options["page_table"] is None:
        k, v = _slice_tokens(k, keys), _slice_tokens(v, keys)
    out, lse = drop_in_attention(_slice_tokens(q, rows), k, v, return_lse=True, **options)
    return _pad_tokens(out, rows, q), _pad_tokens(lse, rows, q, -torch.inf)


def _gradients(
    results: Results, wanted: list[str], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Gradients:
    """Returns the gradients for all of q, k and v. Tokens outside `cu_seqlens` get 0."""
    rows, keys, options = _read_call(q, k, *rest)
    out, lse, d_out, d_lse = (None if x is None else x[rows] for x in results)
    found = gradients_of(q[rows], k[keys], v[keys], out, lse, d_out, d_lse, options, wanted)
    places = {"q": (rows, q), "k": (keys, k), "v": (keys, v)}
    padded = {name: _pad_tokens(getattr(found, name), *places[name]) for name in wanted}
    return replace(found, **padded)


def _slice_tokens(x: Tensor, tokens: slice) -> Tensor:
    """Returns `x[tokens]`, or x itself if that is all of it, since a view slows a small call."""
    return x if tokens == slice(0, x.shape[0]) else x[tokens]


def _pad_tokens(x: Tensor, tokens: slice, whole: Tensor, value: float = 0.0) -> Tensor:
    """Returns as many tokens as `whole` has, with x at `tokens` and `value` elsewhere."""
    if x.shape[0] == whole.shape[0]:
        return x
    return pad(x, (0, 0) * (x.ndim - 1) + (tokens.start, len(whole) - tokens.stop), value=value)


varlen_operator = define_attention(
    "_flash_attn_varlen",
    (
        "Tensor cu_seqlens_q",
        "Tensor cu_seqlens_k",
        "Tensor? page_table",
        "SymInt? left",
        "SymInt? right",
        "float? scale",
        "float? softcap",
        "Tensor? alibi_slopes",
    ),
    _attend,
    _gradients,
)
