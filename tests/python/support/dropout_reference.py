"""Which weights dropout keeps, from a second implementation of the library's generator."""

import numpy as np


def _split_mix(bits):
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)]:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def kept(dropout, seed, sequence, heads, queries, keys):
    """Booleans [heads, queries, keys] for one sequence."""
    head, query = np.arange(heads, dtype=np.uint64), np.arange(queries, dtype=np.uint64)
    of_head = _split_mix(_split_mix(np.array([seed], np.uint64)) + np.uint64(sequence << 32) + head)
    of_row = _split_mix(of_head[:, None] + query)[..., None]
    low, high = of_row.astype(np.uint32), (of_row >> np.uint64(32)).astype(np.uint32)
    bits = (low + np.arange(keys, dtype=np.uint32)) * np.uint32(0x9E3779B9)
    bits = (bits ^ (bits >> 16) ^ high) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits >= int(dropout * 2**32)
