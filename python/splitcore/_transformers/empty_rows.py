"""Gives a query that sees no key the output and the gradients that eager attention gives it.

Eager attention hides a key by adding the lowest finite number, which swamps the score. If every key
is hidden they all weigh the same, so the output is the mean of the values, where the kernel gives
0. Autograd does not notice the swamping, and sends a gradient through those scores to q and k.

Such rows affect training: with left padding, the last padded position predicts the first token.

Throughout, `out` is [batch, queries, heads, width], and `rows` is boolean [batch, heads, queries].
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from splitcore._torch.derivatives import are_ordinary, recomputed_gradients
from splitcore._transformers.eager import usual_attention


def fill_with_mean_value(out: Tensor, rows: Tensor, value: Tensor) -> None:
    """Overwrites `rows` of the output with the mean of the values. This is for inference."""
    torch.where(rows.mT[..., None], _mean_value(out, value), out, out=out)


def with_mean_value(
    out: Tensor,
    rows: Tensor,
    operands: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    scoring: dict[str, Any],
) -> Tensor:
    """Returns the output with the mean of the values in `rows`, which get eager's gradients."""
    return _MeanValue.apply(out, rows, scoring, *operands, bias)  # type: ignore[no-any-return]


class _MeanValue(torch.autograd.Function):
    """Puts the mean of the values in the empty rows, and differentiates them in plain PyTorch.

    A batch can be mostly padding, and a loss uses few of its empty rows. So the backward pass
    computes scores only for the queries at which such a row has a gradient.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, rows: Tensor, scoring: Any, *inputs: Any) -> Tensor:
        """`inputs` are q, k, v, and the bias or None."""
        ctx.save_for_backward(*inputs)
        ctx.is_empty, ctx.scoring = rows.mT[..., None], scoring
        return torch.where(ctx.is_empty, _mean_value(out, inputs[2]), out).contiguous()

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        is_needed = ctx.needs_input_grad[3:]
        d_kernel, d_empty = d_out.masked_fill(ctx.is_empty, 0), d_out.where(ctx.is_empty, 0)
        # A second derivative also depends on the rows whose gradient happens to be 0. And under
        # vmap, the gradient's values cannot choose the rows.
        needs_all_rows = torch.is_grad_enabled() or not are_ordinary(d_out)
        matters = ctx.is_empty if needs_all_rows else d_empty != 0
        queries = _queries_in(matters.any(3).mT)
        if not (len(queries) and any(is_needed)):
            return d_kernel, None, None, *[None] * len(is_needed)
        recompute = partial(_with_every_key_hidden, queries, ctx.scoring)
        d_rows = d_empty.index_select(1, queries).float()
        gradients = recomputed_gradients(recompute, ctx.saved_tensors, is_needed, [d_rows])
        return d_kernel, None, None, *gradients


def _mean_value(out: Tensor, value: Tensor) -> Tensor:
    """The mean of each query head's values, as [batch, 1, heads, width]."""
    mean = value.mean(2).repeat_interleave(out.shape[2] // value.shape[1], 1)
    return mean[:, None].to(out.dtype)


def _queries_in(rows: Tensor) -> Tensor:
    """The indices of the queries at which any sequence and head has one of `rows`."""
    return rows.flatten(0, 1).any(0).nonzero()[:, 0]


def _with_every_key_hidden(
    queries: Tensor,
    scoring: dict[str, Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor]:
    """Computes eager's formula for empty rows, in float32, at the indices in `queries`."""
    if bias is not None and bias.ndim > 1 and bias.shape[-2] > 1:
        bias = bias[..., queries, :]
    out, _ = usual_attention(
        torch.nn.Module(),
        query[:, :, queries].float(),
        key.float(),
        value.float(),
        query.new_full((), torch.finfo(torch.float32).min, dtype=torch.float32),
        scaling=scoring.get("scale"),
        softcap=scoring.get("softcap"),
        position_bias=None if bias is None else bias.float(),
    )
    return (out,)
