"""PyTorch's attention: the call that users write, and the fastest form known for each shape."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

import splitcore as sc
from splitcore._arrays import Array
from splitcore._bench.shapes import Shape

Form = Callable[[Tensor, Tensor, Tensor], Any]
Sdpa = Callable[..., Tensor]  # `scaled_dot_product_attention`, or a stand-in for it.

_CHUNK_QUERIES = 256


def to_tensor(array: Array) -> Tensor:
    """Returns a tensor that views the array's memory."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_arrays(result: Any) -> list[Array]:
    return [sequence.float().numpy() for sequence in result]


def forms(shape: Shape) -> dict[str, Form]:
    """Returns PyTorch's plain call for a shape, and its tuned form if there is one, by name."""
    torch.set_num_threads(sc.get_num_threads())
    best = tuned(shape)
    return {"PyTorch": plain(shape)} | ({} if best is None else {"PyTorch tuned": best})


def tuned(shape: Shape, function: Sdpa = sdpa) -> Form | None:
    """Returns a faster way than `plain` to use the function on this shape, if one is known."""
    form: Form | None = None
    if shape.q_heads > shape.kv_heads and not shape.causal:
        form = partial(folded, function, None)
    elif shape.q_heads > shape.kv_heads and shape.draft:
        form = partial(folded, function, to_tensor(shape.folded_bias()))
    if shape.ragged:
        return _looped(shape, form or function)
    return form if shape.left is None else _chunked(shape, function)


def plain(shape: Shape, function: Sdpa = sdpa) -> Form:
    """Returns the call that users write, of `scaled_dot_product_attention` or a stand-in."""
    options: dict[str, Any] = {"enable_gqa": True} if shape.q_heads > shape.kv_heads else {}
    if shape.ragged:
        used = torch.arange(max(shape.kv_lens)) < torch.tensor(shape.kv_lens)[:, None]
        options["attn_mask"] = used[:, None, None]
    elif shape.left is not None or shape.draft:
        options["attn_mask"] = torch.from_numpy(shape.visible(0, np.arange(shape.q_lens[0])))
    elif shape.causal:
        options["is_causal"] = True
    return partial(function, **options)


def each_request(shape: Shape, q: Array, k: Array, v: Array) -> Callable[[], Tensor]:
    """Returns a run of a packed causal batch, one request at a time, each in its fastest form.

    The arrays and the run's result are [tokens, heads, width]. The requests are copied to
    PyTorch's layout beforehand, so the run does not pay for that.
    """
    torch.set_num_threads(sc.get_num_threads())
    parts = [
        [part.transpose(0, 1)[None].contiguous() for part in to_tensor(x).split(list(lens))]
        for x, lens in ((q, shape.q_lens), (k, shape.kv_lens), (v, shape.kv_lens))
    ]
    calls = []
    for queries, keys, *operands in zip(shape.q_lens, shape.kv_lens, *parts, strict=True):
        request = replace(shape, q_lens=[queries], kv_lens=[keys], causal=queries > 1)
        calls.append(partial(tuned(request) or plain(request), *operands))
    return lambda: torch.cat([call()[0].transpose(0, 1) for call in calls])


def folded(function: Sdpa, bias: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Runs the query heads of each KV head as further queries of one head.

    PyTorch's fused kernel needs K and V of equal width. So where V is the start of K, as in MLA,
    all of K is passed as V, and the result is cut to V's width.
    """
    batch, heads, queries, width = q.shape
    rows = q.reshape(batch, k.shape[1], -1, width)
    out = function(rows, k, v if v.shape[-1] == width else k, bias)
    return out.reshape(batch, heads, queries, width)[..., : v.shape[-1]]


def _looped(shape: Shape, form: Form) -> Form:
    """Runs a ragged batch one sequence at a time, without its padding."""
    lens = list(enumerate(zip(shape.q_lens, shape.kv_lens, strict=True)))
    return lambda q, k, v: [
        form(q[b : b + 1, :, :queries], k[b : b + 1, :, :keys], v[b : b + 1, :, :keys])[0]
        for b, (queries, keys) in lens
    ]


def _chunked(shape: Shape, function: Sdpa) -> Form:
    """Runs a sliding window in chunks of queries, each over only the keys that it can see."""
    chunks = []
    for first in range(0, shape.q_lens[0], _CHUNK_QUERIES):
        queries = np.arange(first, min(first + _CHUNK_QUERIES, shape.q_lens[0]))
        visible = shape.visible(0, queries)
        seen = np.flatnonzero(visible.any(axis=0))
        keys = slice(seen[0], seen[-1] + 1)
        bias = np.where(visible[:, keys], 0, -np.inf).astype(shape.dtype)
        chunks.append((slice(first, queries[-1] + 1), keys, to_tensor(bias)))
    return lambda q, k, v: torch.cat(
        [
            function(q[:, :, rows], k[:, :, keys], v[:, :, keys], bias)
            for rows, keys, bias in chunks
        ],
        2,
    )
