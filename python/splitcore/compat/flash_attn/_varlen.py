"""The operator behind `flash_attn_varlen_func`."""

from typing import Any

from torch import Tensor

from splitcore._backward import Gradients
from splitcore._mask import Mask
from splitcore._torch.define_attention import Results, define_attention, read_seed
from splitcore._torch.packed import Sequences, attend_packed, packed_gradients, read_both_totals
from splitcore._torch.saved_call import Options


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
) -> tuple[Sequences, Sequences, Options]:
    """Returns the sequences of q and of k, and the other keywords of `attention`."""
    is_paged = page_table is not None
    queries, keys = read_both_totals(q, k, cu_seqlens_q, cu_seqlens_k, "cu_seqlens", is_paged)
    options = {
        "page_table": page_table,
        "mask": Mask(left, right),
        "scale": scale,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "dropout": dropout,
        "seed": read_seed(seed),
    }
    return queries, keys, options


def _attend(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return attend_packed(q, k, v, *_read_call(q, k, *rest))


def _gradients(
    results: Results, wanted: list[str], q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> Gradients:
    return packed_gradients(results, wanted, q, k, v, *_read_call(q, k, *rest))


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
