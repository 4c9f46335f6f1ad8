"""Plain float64 attention, with which `demo` and `bench` check their results."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from splitcore._arrays import Array

Floats = npt.NDArray[np.float64]


def reference_rows(
    q: Array, k: Array, v: Array, visible: Array, adjust: Callable[[Floats], Floats] | None = None
) -> Floats:
    """Computes attention for one KV head in float64.

    q is [..., rows, width], k and v are [keys, width], and `visible` is boolean [rows, keys].
    `adjust` returns changed scores. Columns that it appends are sinks, with a weight but no value.
    """
    q, k, v = (np.asarray(array, np.float64) for array in (q, k, v))
    scores = q @ k.T / np.sqrt(q.shape[-1])
    if adjust is not None:
        scores = adjust(scores)
    scores[..., : len(k)] += np.where(visible, 0, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    result: Floats = weights[..., : len(k)] @ v / weights.sum(axis=-1, keepdims=True)
    return result


def reference_gradients(
    q: Floats, k: Floats, v: Floats, visible: Array, d_out: Floats, factors: Floats | float
) -> tuple[Floats, Floats, Floats]:
    """Computes the gradients of q, k and v for one KV head in float64.

    q and d_out are [heads, rows, width], k and v are [keys, width], and `visible` is boolean
    [rows, keys]. `factors` multiply the weights after the softmax, as dropout does.
    """
    scale = q.shape[-1] ** -0.5
    scores = np.where(visible, scale * q @ k.T, -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    d_weights = factors * (d_out @ v.T)
    d_dots = scale * weights * (d_weights - (weights * d_weights).sum(axis=-1, keepdims=True))
    d_k = (d_dots.swapaxes(1, 2) @ q).sum(axis=0)
    d_v = ((factors * weights).swapaxes(1, 2) @ d_out).sum(axis=0)
    return d_dots @ k, d_k, d_v


def relative_error(result: Array, expected: Floats) -> float:
    """Returns the largest absolute difference, divided by the largest expected magnitude."""
    return float(np.abs(np.asarray(result, np.float64) - expected).max() / np.abs(expected).max())
