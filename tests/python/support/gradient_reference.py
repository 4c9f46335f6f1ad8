"""Attention's gradients, by PyTorch's autograd on the definition. The arrays are NumPy's."""

import numpy as np
import torch

import splitcore as sc
from dropout_reference import kept
from reference import dense_part, spans_of, visible_pairs


def inputs_of(q, k, v, options):
    """The inputs that have gradients, by their names in `Gradients`."""
    q_extra, k_extra = options.get("qk_extra", (None, None))
    inputs = {"q": q, "k": k, "v": v, "q_extra": q_extra, "k_extra": k_extra}
    inputs |= {name: options.get(name) for name in ("bias", "sinks")}
    return {name: x for name, x in inputs.items() if x is not None}


def _tensor(array, dtype):
    return torch.tensor(np.ascontiguousarray(array, np.float64).reshape(array.shape).copy()).to(
        dtype
    )


def _sequence_loss(x, d_out, d_lse, sequence, q_span, kv_span, options):
    """sum(out * d_out) + sum(lse * d_lse) over one sequence. The tensors are in "bhsd"."""
    (q_outer, q_first, queries), (kv_outer, kv_first, keys) = q_span, kv_span
    get, dtype, heads = options.get, x["q"].dtype, x["q"].shape[1]

    def of_rows(tensor):
        return tensor[q_outer, :, q_first : q_first + queries]

    def of_keys(tensor):
        tokens = tensor[kv_outer, :, kv_first : kv_first + keys]
        return tokens.repeat_interleave(heads // len(tokens), 0)

    q, k = of_rows(x["q"]), of_keys(x["k"])
    if "q_extra" in x:
        q, k = torch.cat([q, of_rows(x["q_extra"])], -1), torch.cat([k, of_keys(x["k_extra"])], -1)
    scores = q @ k.mT * get("scale", q.shape[-1] ** -0.5)
    if cap := get("softcap"):
        scores = cap * torch.tanh(scores / cap)

    mask = get("mask", sc.Mask())
    seen, positions = visible_pairs(mask, sequence, queries, keys)
    by_slot = get("layout") != "thd"
    place = sequence, np.arange(queries) + q_first * by_slot, np.arange(keys) + kv_first * by_slot
    if "bias" in x:
        elements = np.arange(x["bias"].numel()).reshape(x["bias"].shape)
        bias = x["bias"].flatten()[torch.tensor(dense_part(elements, *place))]
        scores, seen = scores + bias.to(dtype), seen & (bias != -np.inf).numpy()
    if get("alibi_slopes") is not None:
        slopes = np.atleast_2d(options["alibi_slopes"]).astype(np.float64)
        slopes = slopes[sequence % len(slopes), :, None, None]
        scores = scores - _tensor(slopes * abs(positions - np.arange(keys)), dtype)
    if mask.keep is not None:
        seen = seen & dense_part(mask.keep, *place)
    scores = scores.masked_fill(torch.tensor(~seen), -np.inf)

    # A row that sees nothing gets a sink of 0, which takes its whole weight and has no gradient.
    is_empty = (scores == -np.inf).all(-1, keepdim=True)
    sinks = torch.where(is_empty, 0, -np.inf)
    if "sinks" in x:
        sinks = x["sinks"][:, None, None].expand(heads, queries, 1)
    scores = torch.cat([scores, sinks.to(dtype)], -1)
    weights = scores.softmax(-1)[..., :keys]
    if dropout := get("dropout"):
        stays = kept(dropout, options["seed"], sequence, heads, queries, keys)
        weights = weights * torch.tensor(stays) / (1 - dropout)
    loss = (weights @ of_keys(x["v"]) * of_rows(d_out)).sum()
    if d_lse is not None:
        lse = scores.logsumexp(-1, keepdim=True)
        loss = loss + (lse * of_rows(d_lse)).sum()
    return loss


def reference_gradients(q, k, v, d_out, d_lse, dtype, **options):
    """Returns each gradient by name, as a float64 array, from arithmetic in the torch `dtype`."""
    layout = options.get("layout", "bhsd")

    def as_bhsd(x):
        return x if layout == "bhsd" else (x[None] if layout == "thd" else x).transpose(1, 2)

    leaves = {}
    for name, x in inputs_of(q, k, v, options).items():
        own_dtype = dtype if dtype == torch.float64 else getattr(torch, x.dtype.name)
        leaves[name] = _tensor(x, own_dtype).requires_grad_()
    x = {name: t if name in ("bias", "sinks") else as_bhsd(t) for name, t in leaves.items()}
    d_out = as_bhsd(_tensor(d_out, dtype))
    d_lse = None if d_lse is None else as_bhsd(_tensor(d_lse[..., None], dtype))
    batch = len(options["q_lens"]) if layout == "thd" else len(q)
    get = options.get
    q_spans = spans_of(layout, batch, x["q"].shape[2], get("q_lens"), get("q_starts"))
    kv_spans = spans_of(layout, batch, x["k"].shape[2], get("kv_lens"), get("kv_starts"))
    loss = sum(
        _sequence_loss(x, d_out, d_lse, b, q_spans[b], kv_spans[b], options) for b in range(batch)
    )
    gradients = torch.autograd.grad(loss, list(leaves.values()))
    return {name: g.double().numpy() for name, g in zip(leaves, gradients, strict=True)}


def assert_accurate_gradients(gradients, q, k, v, d_out, d_lse=None, **options):
    """Checks `Gradients` to within twice the error of plain autograd in q's dtype, plus 1e-5."""
    exact = reference_gradients(q, k, v, d_out, d_lse, torch.float64, **options)
    plain = reference_gradients(q, k, v, d_out, d_lse, getattr(torch, q.dtype.name), **options)
    for name, x in inputs_of(q, k, v, options).items():
        got = getattr(gradients, name)
        assert (got.shape, got.dtype) == (x.shape, x.dtype)
        errors = abs(plain[name] - exact[name])
        tolerance = 2 * errors[np.isfinite(errors)].max(initial=0) + 1e-5
        np.testing.assert_allclose(
            got.astype(np.float64), exact[name], rtol=0, atol=tolerance, err_msg=name
        )
