"""Arrays for tests."""

import ctypes
import mmap

import ml_dtypes
import numpy as np

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def qkv(queries, keys, width=16, heads=2, kv_heads=None, batch=1, dtype=np.float32):
    q = normal(batch, heads, queries, width, dtype=dtype, seed=1)
    k, v = (normal(batch, kv_heads or heads, keys, width, dtype=dtype, seed=s) for s in (2, 3))
    return q, k, v


def column(*values, dtype=np.float32):
    """A [1, 1, tokens, 1] array with one token for each value."""
    return np.array(values, dtype).reshape(1, 1, -1, 1)


def assert_same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    assert a.tobytes() == b.tobytes()


def guarded(array, at_end=True):
    """A copy that ends (or starts) at an inaccessible page, so that an overrun faults."""
    page = mmap.PAGESIZE
    inside = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in (0, page + inside):
        assert _libc.mprotect(memory.ctypes.data + offset, page, 0) == 0
    start = page + (inside - array.nbytes if at_end else 0)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def forbid_access(array):
    """Makes the whole pages of a contiguous part of a `guarded` array inaccessible."""
    first = -(-array.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (array.ctypes.data + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    assert first >= end or _libc.mprotect(first, end - first, 0) == 0


def scrambled(array, rng):
    """The same values in guarded memory, often with permuted, reversed or widened strides."""
    at_end = rng.random() < 0.7
    if rng.random() < 0.6 or array.ndim == 0:
        return guarded(array, at_end)
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, -1, 2], array.ndim)
    shape = np.array(array.shape)[order] * abs(steps)
    memory = guarded(np.zeros(shape, array.dtype), at_end)
    view = memory[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(order))
    view[...] = array
    return view
