"""The attention calls that the training workloads differentiate: ours, and PyTorch's forms."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import splitcore as sc
from splitcore._bench.shapes import Shape
from splitcore._bench.torch_peer import Form, Sdpa, folded, plain, to_tensor

# The queries in one call of the chunked form, tuned with train-window and train-dropout on Zen 3.
_FUSED_CHUNK, _DROPOUT_CHUNK = 256, 128


def ours(shape: Shape, dropout: float) -> Form:
    return partial(sc.attention, **shape.options(), dropout=dropout)


def of_torch(shape: Shape, dropout: float) -> dict[str, Form]:
    """Returns the call that users write, and each form that may train faster, by name."""
    torch.set_num_threads(sc.get_num_threads())
    function = partial(scaled_dot_product_attention, dropout_p=dropout)
    forms = {"PyTorch": plain(shape, function)}
    # With dropout PyTorch has no fused kernel, and repeats the KV heads itself.
    if shape.q_heads > shape.kv_heads and not dropout:
        forms["PyTorch repeated"] = partial(_repeated, forms["PyTorch"])
    if shape.causal:
        forms["PyTorch chunked"] = _chunked(
            shape, function, _DROPOUT_CHUNK if dropout else _FUSED_CHUNK
        )
    return forms


def _repeated(form: Form, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Gives each query head its own copy of its KV head."""
    out: Tensor = form(q, *(x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)))
    return out


def _chunked(shape: Shape, function: Sdpa, size: int) -> Form:
    """Runs causal self-attention in chunks of `size` queries, each over the keys that it sees.

    The inputs are split once and joined for each call. Slicing them would be much slower, because
    the backward pass of each slice fills a tensor as large as the whole input.
    """
    chunks = []
    for first in range(0, shape.q_lens[0], size):
        stop = min(first + size, shape.q_lens[0])
        visible = shape.visible(0, np.arange(first, stop))
        oldest = int(visible[0].argmax()) // size
        bias = np.where(visible[:, oldest * size : stop], 0, -np.inf).astype(shape.dtype)
        folded_bias = np.tile(bias, (shape.q_heads // shape.kv_heads, 1))
        chunks.append((slice(oldest, first // size + 1), to_tensor(folded_bias)))

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, keys, values = (x.split(size, 2) for x in (q, k, v))
        outs = [
            folded(function, bias, rows, torch.cat(keys[seen], 2), torch.cat(values[seen], 2))
            for rows, (seen, bias) in zip(queries, chunks, strict=True)
        ]
        return torch.cat(outs, 2)

    return attend
