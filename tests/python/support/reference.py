"""Attention in float64, straight from its definition. It shares no code with the library."""

import ml_dtypes
import numpy as np

import splitcore as sc
from dropout_reference import kept

CODE_DTYPES = {
    "int8": np.int8,
    "int4": ml_dtypes.int4,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}


def values_of(x):
    """The values of an array or of a `Quantized`, in float64."""
    if not isinstance(x, sc.Quantized):
        return np.asarray(x, np.float64)
    data = x.data
    if data.dtype == np.uint8 and x.format in ("int4", "mxfp4"):
        pairs = np.stack([data & 15, data >> 4], axis=-1)
        data = pairs.reshape(*data.shape[:-1], 2 * data.shape[-1])[..., : x.width]
    codes = data.view(CODE_DTYPES[x.format]).astype(np.float64)
    if not x.format.startswith("mx"):
        codes = codes if x.offset is None else codes + x.offset.astype(np.float64)
        return codes * x.scale.astype(np.float64)
    scale = x.scale.view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    for axis, size in enumerate(codes.shape):
        if scale.shape[axis] != size:
            scale = scale.take(np.arange(size) // 32, axis)
    return codes * scale


def _as_bhsd(x, layout):
    x = values_of(x)
    x = x[None] if x.ndim == 3 else x
    return x if layout == "bhsd" else x.swapaxes(1, 2)


def _pick(value, sequence):
    return value[sequence] if isinstance(value, tuple) else value


def spans_of(layout, batch, capacity, lens, starts):
    """(outer index, first slot, length) of each sequence."""
    starts = [0] * batch if starts is None else starts
    lens = [capacity - start for start in starts] if lens is None else lens
    if layout == "thd":
        return [(0, sum(lens[:b]), lens[b]) for b in range(batch)]
    return [(b, starts[b], lens[b]) for b in range(batch)]


def dense_part(array, sequence, rows, columns):
    array = np.asarray(array)
    array = array.reshape((1,) * (4 - array.ndim) + array.shape)
    array = array[sequence if len(array) > 1 else 0]
    array = array[:, rows] if array.shape[1] != 1 else array
    return array[:, :, columns] if array.shape[2] != 1 else array


def visible_pairs(mask, sequence, queries, keys):
    """Booleans [queries, keys] that are true for visible pairs, and each query's position.

    The positions are computed in Python's integers, so that extreme offsets cannot overflow.
    """
    i, j = np.arange(queries, dtype=object)[:, None], np.arange(keys)
    p = i + _pick(mask.offset, sequence) + (keys - queries if mask.align == "bottom_right" else 0)
    seen = np.ones((queries, keys), bool)
    if mask.left is not None:
        seen &= j >= (p - _pick(mask.left, sequence)).clip(-1, keys).astype(int)
    if mask.right is not None:
        seen &= j <= (p + _pick(mask.right, sequence)).clip(-1, keys).astype(int)
    seen |= j < _pick(mask.prefix, sequence)
    if mask.tree is not None:
        tree = mask.tree[sequence if len(mask.tree) > 1 else 0]
        for key in range(max(keys - queries, 0), keys):
            seen[:, key] &= tree[:queries, key - (keys - queries)]
    return seen, p.astype(np.float64)


def reference(q, k, v, *, layout="bhsd", rounding=np.float64, **options):
    """Returns (out, lse). Each intermediate result is rounded to the dtype `rounding`."""

    def rounded(x):
        return x.astype(rounding).astype(np.float64)

    get = options.get
    mask, page_table = get("mask") or sc.Mask(), get("page_table")
    q, k, v = (_as_bhsd(x, layout) for x in (q, k, v))
    if get("qk_extra"):
        q_extra, k_extra = (_as_bhsd(x, layout) for x in options["qk_extra"])
        k_extra = np.broadcast_to(k_extra, k.shape[:3] + k_extra.shape[3:])
        q, k = np.concatenate([q, q_extra], -1), np.concatenate([k, k_extra], -1)
    shared = [_as_bhsd(x, layout)[0] for x in get("shared_prefix") or ()]
    shared_keys = shared[0].shape[1] if shared else 0
    batch = len(options["q_lens"]) if layout == "thd" else len(q)
    heads, group = q.shape[1], q.shape[1] // k.shape[1]
    scale = q.shape[-1] ** -0.5 if get("scale") is None else options["scale"]
    out = np.zeros(q.shape[:3] + v.shape[3:])
    lse = np.full(q.shape[:3], -np.inf)

    q_spans = spans_of(layout, batch, q.shape[2], get("q_lens"), get("q_starts"))
    kv_spans = spans_of(layout, batch, k.shape[2], get("kv_lens"), get("kv_starts"))
    for b, ((q_outer, q_first, queries), (outer, first, own)) in enumerate(
        zip(q_spans, kv_spans, strict=True)
    ):
        tokens = np.arange(own)
        if page_table is None:
            keys, values = (x[outer][:, first + tokens] for x in (k, v))
        else:
            pages, slots = page_table[b][tokens // k.shape[2]], tokens % k.shape[2]
            keys, values = (x[pages, :, slots].swapaxes(0, 1) for x in (k, v))
        if shared:
            keys = np.concatenate([shared[0], keys], 1)
            values = np.concatenate([shared[1], values], 1)
        keys, values = keys.repeat(group, 0), values.repeat(group, 0)
        rows = q_first + np.arange(queries)
        seen, p = visible_pairs(mask, b, queries, shared_keys + own)
        seen = np.broadcast_to(seen, (heads, *seen.shape))
        by_position = layout == "thd" or page_table is not None
        mask_rows, own_column = (rows - q_first, 0) if by_position else (rows, first)
        columns = np.concatenate([np.arange(shared_keys), shared_keys + own_column + tokens])

        with np.errstate(all="ignore"):
            scores = rounded(scale * rounded(rounded(q[q_outer][:, rows]) @ keys.swapaxes(1, 2)))
            if get("softcap"):
                scores = options["softcap"] * np.tanh(scores / options["softcap"])
            if get("bias") is not None:
                bias = dense_part(options["bias"], b, mask_rows, columns).astype(np.float64)
                scores, seen = scores + bias, seen & (bias != -np.inf)
            if get("alibi_slopes") is not None:
                slopes = np.broadcast_to(values_of(options["alibi_slopes"]), (batch, heads))[b]
                scores = scores - slopes[:, None, None] * abs(p - np.arange(shared_keys + own))
            if mask.keep is not None:
                seen = seen & dense_part(mask.keep, b, mask_rows, columns)
            scores = np.where(seen, rounded(scores), -np.inf)

            sinks = np.full(heads, -np.inf) if get("sinks") is None else values_of(options["sinks"])
            top = np.maximum(scores.max(-1, initial=-np.inf), sinks[:, None])
            top = np.where(top == -np.inf, 0, top)
            weights = np.exp(scores - top[..., None])
            total = weights.sum(-1) + np.exp(sinks[:, None] - top)
            weights = rounded(weights / np.where(total == 0, 1, total)[..., None])
            if dropout := get("dropout"):
                stays = kept(dropout, options["seed"], b, *weights.shape)
                weights = rounded(weights * stays / (1 - dropout))
            finite = np.isfinite(values)
            result = weights @ np.where(finite, values, 0)
            for head, key in zip(*np.nonzero(~finite.all(-1)), strict=True):
                result[head, seen[head, :, key]] += np.where(
                    finite[head, key], 0, values[head, key]
                )
            out[q_outer][:, rows], lse[q_outer][:, rows] = rounded(result), top + np.log(total)

    if layout == "bhsd":
        return out, lse
    out, lse = out.swapaxes(1, 2), lse.swapaxes(1, 2)
    return (out[0], lse[0]) if layout == "thd" else (out, lse)


def assert_accurate(result, q, k, v, **options):
    """Checks (out, lse) to within twice the error of plain attention in q's dtype, plus 1e-5."""
    operands = [q, k, v, *options.get("shared_prefix", ())]
    quantized = any(isinstance(x, sc.Quantized) for x in operands)
    exact = reference(q, k, v, **options)
    plain = reference(q, k, v, rounding=ml_dtypes.bfloat16 if quantized else q.dtype, **options)
    for got, expected, rough in zip(result, exact, plain, strict=True):
        assert got.shape == expected.shape
        with np.errstate(invalid="ignore"):
            errors = np.maximum(abs(rough - expected), abs(expected.astype(got.dtype) - expected))
        tolerance = 2 * errors[np.isfinite(errors)].max(initial=0) + 1e-5
        np.testing.assert_allclose(got.astype(np.float64), expected, rtol=2e-7, atol=tolerance)


def check(q, k, v, **options):
    """Runs attention, checks it, and returns (out, lse)."""
    result = sc.attention(q, k, v, return_lse=True, **options)
    assert_accurate(result, q, k, v, **options)
    return result


def cosine(result, expected):
    """The cosine similarity of two arrays, each taken as one vector."""
    result, expected = (np.asarray(x, np.float64).ravel() for x in (result, expected))
    return result @ expected / np.linalg.norm(result) / np.linalg.norm(expected)
