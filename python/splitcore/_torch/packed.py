"""Attention over packed sequences whose boundaries are running totals, in flash-attn's conventions.

PyTorch's `varlen_attn` and the flash-attn stand-in share this. They read the totals inside their
operators, so a compiled graph need not read them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from splitcore._backward import Gradients, gradients_of
from splitcore._numbers import integers
from splitcore._torch.autograd import drop_in_attention
from splitcore._torch.define_attention import Results
from splitcore._torch.saved_call import Options
from splitcore.compat._arguments import lengths_between

Window = Sequence[int]


class Sequences(NamedTuple):
    """Sequences that lie end to end on a token axis."""

    tokens: slice  # The part of the axis that they fill.
    lens: list[int]


def read_totals(totals: Tensor, name: str, tokens: int | None) -> Sequences:
    """Checks running totals, and returns the sequences between them.

    `tokens` is the length of the token axis that they index, or None if there is no such limit.
    """
    ends = integers(totals, name)
    if not ends or ends[0] < 0:
        raise ValueError(f"{name} is {ends}; expected running totals, which rise from 0")
    if tokens is not None and ends[-1] > tokens:
        raise ValueError(f"{name} ends at {ends[-1]}; expected at most the {tokens} packed tokens")
    return Sequences(slice(ends[0], ends[-1]), lengths_between(name, ends))


def read_both_totals(
    q: Tensor, k: Tensor, totals_q: Tensor, totals_k: Tensor, stem: str, is_paged: bool
) -> tuple[Sequences, Sequences]:
    """Returns the sequences of q and of k. Errors name the totals `{stem}_q` and `{stem}_k`."""
    queries = read_totals(totals_q, f"{stem}_q", len(q))
    keys = read_totals(totals_k, f"{stem}_k", None if is_paged else len(k))
    if len(keys.lens) != len(queries.lens):
        raise ValueError(
            f"{stem}_k has {len(totals_k)} entries; expected {len(totals_q)}, as {stem}_q has"
        )
    return queries, keys


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, queries: Sequences, keys: Sequences, options: Options
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for all of q. Queries outside the sequences get 0, with lse -inf."""
    rows, options = queries.tokens, _with_lengths(options, queries, keys)
    if options.get("page_table") is None:
        k, v = _slice_tokens(k, keys.tokens), _slice_tokens(v, keys.tokens)
    out, lse = drop_in_attention(_slice_tokens(q, rows), k, v, return_lse=True, **options)
    return _pad_tokens(out, rows, q), _pad_tokens(lse, rows, q, -torch.inf)


def packed_gradients(
    results: Results,
    wanted: list[str],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Sequences,
    keys: Sequences,
    options: Options,
) -> Gradients:
    """Returns the gradients for all of q, k and v. Tokens outside the sequences get 0."""
    rows, columns, options = queries.tokens, keys.tokens, _with_lengths(options, queries, keys)
    out, lse, d_out, d_lse = (None if x is None else x[rows] for x in results)
    found = gradients_of(q[rows], k[columns], v[columns], out, lse, d_out, d_lse, options, wanted)
    places = {"q": (rows, q), "k": (columns, k), "v": (columns, v)}
    padded = {name: _pad_tokens(getattr(found, name), *places[name]) for name in wanted}
    return replace(found, **padded)


def band(causal: bool, window_size: Window) -> tuple[int | None, int | None]:
    """Returns (left, right) for a `Mask`. An unbounded side, -1 in flash-attn, becomes None."""
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; expected (left, right)")
    left, right = window_size
    return None if left < 0 else left, 0 if causal else None if right < 0 else right


def heads_first(lse: Tensor) -> Tensor:
    """Converts lse from [..., queries, heads] to flash-attn's [..., heads, queries].

    A row that sees no key has -inf in splitcore, and +inf in flash-attn.
    """
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


def _with_lengths(options: Options, queries: Sequences, keys: Sequences) -> Options:
    return {**options, "layout": "thd", "q_lens": queries.lens, "kv_lens": keys.lens}


def _slice_tokens(x: Tensor, tokens: slice) -> Tensor:
    """Returns `x[tokens]`, or x itself if that is all of it, since a view slows a small call."""
    return x if tokens == slice(0, x.shape[0]) else x[tokens]


def _pad_tokens(x: Tensor, tokens: slice, whole: Tensor, value: float = 0.0) -> Tensor:
    """Returns as many tokens as `whole` has, with x at `tokens` and `value` elsewhere."""
    if x.shape[0] == whole.shape[0]:
        return x
    return pad(x, (0, 0) * (x.ndim - 1) + (tokens.start, len(whole) - tokens.stop), value=value)
