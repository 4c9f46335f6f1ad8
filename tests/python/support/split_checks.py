"""Inputs and checks for the tests of `split`."""

import numpy as np

from arrays import assert_same_bits


def random_bits(shape, dtype, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(shape).copy()


def expected_pieces(x, sizes, axis):
    return np.split(x, np.cumsum(sizes)[:-1], axis)


def assert_split(pieces, x, sizes, axis):
    for piece, expected in zip(pieces, expected_pieces(x, sizes, axis), strict=True):
        assert piece.flags.c_contiguous
        assert_same_bits(piece, expected)


class Exporter:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()
