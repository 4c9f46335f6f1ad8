"""Plain float64 attention, with which `demo` and `bench` check their results."""

import numpy as np
import numpy.typing as npt

from splitcore._arrays import Array

Floats = npt.NDArray[np.float64]


def reference_rows(q: Array, k: Array, v: Array, visible: Array) -> Floats:
    """One KV head: q is [rows, width], k and v are [keys, width], and visible is [rows, keys]."""
    q, k, v = (np.asarray(array, np.float64) for array in (q, k, v))
    scores = np.where(visible, q @ k.T / np.sqrt(q.shape[-1]), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    result: Floats = weights @ v / weights.sum(axis=-1, keepdims=True)
    return result


def relative_error(result: Array, expected: Floats) -> float:
    """The largest difference, over the largest expected value."""
    return float(np.abs(np.asarray(result, np.float64) - expected).max() / np.abs(expected).max())
