"""NumPy arrays with unusual memory, and NumPy's names for the output's dtype."""

import numpy as np
import pytest

import splitcore as sc
from arrays import assert_same_bits, qkv
from reference import assert_accurate


@pytest.mark.parametrize("out_dtype", ["float32", np.float32])
def test_float32_output_from_16_bit_input(out_dtype):
    arrays = qkv(3, 50, dtype=np.float16)
    result = sc.attention(*arrays, out_dtype=out_dtype, return_lse=True)
    assert result[0].dtype == np.float32
    assert_accurate(result, *(array.astype(np.float32) for array in arrays))


def test_odd_numpy_memory(tmp_path):
    q, k, v = qkv(3, 5)
    records = np.zeros(k.shape, [("flag", "u1"), ("value", "f4")])
    records["value"] = k
    np.save(tmp_path / "v.npy", v)
    mapped = np.load(tmp_path / "v.npy", mmap_mode="r")
    assert_same_bits(sc.attention(q.astype(">f4"), records["value"], mapped), sc.attention(q, k, v))
