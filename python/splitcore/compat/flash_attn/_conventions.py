"""Converts flash-attn's soft cap and its stacked tensors to splitcore's forms."""

from torch import Tensor


def optional_cap(softcap: float) -> float | None:
    """Returns the soft cap, or None if it is 0 or less, which in flash-attn means no cap."""
    return None if softcap <= 0 else softcap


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
