"""Converts between flash-attn's conventions and splitcore's, for arguments and results."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitcore._numbers import integers
from splitcore.compat._arguments import lengths_between

Window = Sequence[int]


def band(causal: bool, window_size: Window) -> tuple[int | None, int | None]:
    """Returns (left, right) for a `Mask`. An unbounded side, -1 in flash-attn, becomes None."""
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}; expected (left, right)")
    left, right = window_size
    return None if left < 0 else left, 0 if causal else None if right < 0 else right


def optional_cap(softcap: float) -> float | None:
    """Returns the soft cap, or None if it is 0 or less, which in flash-attn means no cap."""
    return None if softcap <= 0 else softcap


def heads_first(lse: Tensor) -> Tensor:
    """Converts lse from [..., queries, heads] to flash-attn's [..., heads, queries].

    A row that sees no key has -inf in splitcore, and +inf in flash-attn.
    """
    return lse.masked_fill(lse == -torch.inf, torch.inf).mT.contiguous()


def read_cu_seqlens(totals: Tensor, name: str, tokens: int | None) -> tuple[slice, list[int]]:
    """Checks cumulative sequence lengths, and returns the tokens in use and each sequence's length.

    `tokens` is the length of the token axis that they index, or None if there is no such limit.
    """
    ends = integers(totals, name)
    if not ends or ends[0] < 0:
        raise ValueError(f"{name} is {ends}; expected running totals, which rise from 0")
    if tokens is not None and ends[-1] > tokens:
        raise ValueError(f"{name} ends at {ends[-1]}; expected at most the {tokens} packed tokens")
    return slice(ends[0], ends[-1]), lengths_between(name, ends)


def check_stacked(packed: Tensor, name: str, parts: int, rank: int) -> None:
    """Checks the shape of a `qkv` tensor, which has 3 parts, or of a `kv` tensor, which has 2."""
    if packed.ndim != rank or packed.shape[-3] != parts:
        tokens = "batch, tokens" if rank == 5 else "tokens"
        raise ValueError(
            f"{name} has shape {list(packed.shape)}; expected [{tokens}, {parts}, heads, width]"
        )


def unstack(packed: Tensor, name: str, parts: int, rank: int) -> tuple[Tensor, ...]:
    """Returns the q, k and v of a `qkv` tensor, or the k and v of a `kv` tensor, as views."""
    check_stacked(packed, name, parts, rank)
    return packed.unbind(-3)
