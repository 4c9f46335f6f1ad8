// How the decode score kernels keep the sums of a panel's rows in vector lanes.
//
// A kernel multiplies a vector of a key's columns by kRows vectors of queries, and keeps kRows
// vectors of sums for the key. Their lanes must then be added up, which takes nearly as many
// instructions as the products do. It takes fewer if the queries are mixed: lane l of vector j
// holds row (l ^ j) % kRows. Swapping neighbouring lanes then lines up the terms of each row.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// Mixes packed queries, which are [vectors][kRows][kLanes] words of 32 bits.
template <int kRows>
SPLITCORE_INLINE void mix_rows(float* packed, int vectors) {
  for (int vector = 0; kRows > 1 && vector < vectors; ++vector, packed += kRows * kLanes) {
    Vec rows[kRows];
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) rows[row] = load(packed + row * kLanes);
    SPLITCORE_UNROLL
    for (int j = 0; j < kRows; ++j) {
      Vec mixed = rows[0];
      SPLITCORE_UNROLL
      for (int row = 1; row < kRows; ++row) {
        mixed = ((lane_indices() ^ j) & (kRows - 1)) == row ? rows[row] : mixed;
      }
      store(packed + j * kLanes, mixed);
    }
  }
}

// Adds one key's kRows vectors of mixed sums, which are floats or integers. Lane l of the result
// has terms of row l % kRows. No term leaves its group of four lanes.
template <int kRows, class Sums>
SPLITCORE_INLINE Sums unmix(const Sums* sums) {
  if constexpr (kRows == 1) {
    return *sums;
  } else {
    const auto second = __builtin_bit_cast(Vec, unmix<kRows / 2>(sums + kRows / 2));
    return unmix<kRows / 2>(sums) + __builtin_bit_cast(Sums, swap_lanes<kRows / 2>(second));
  }
}

// Finishes the scores of kKeys keys, given each key's result from `unmix`. It multiplies them by
// `factors`, whose lane l is for row l % kRows, and stores them or, with `add`, adds them to
// `scores`, [key][kRows].
template <int kRows, int kKeys>
SPLITCORE_INLINE void store_scores(const Vec (&terms)[kKeys], Vec factors, bool add,
                                   float* scores) {
  SPLITCORE_UNROLL
  for (int key = 0; key < kKeys; key += kLanes / kRows, scores += kLanes) {
    const Vec scaled = sum_each<kRows>(terms + key) * factors;
    store(scores, add ? load(scores) + scaled : scaled);
  }
}

// The same, given the keys' mixed sums.
template <int kRows, int kKeys, class Sums>
SPLITCORE_INLINE void store_scores(const Sums (&sums)[kKeys][kRows], Vec factors, bool add,
                                   float* scores) {
  Vec terms[kKeys];
  SPLITCORE_UNROLL
  for (int key = 0; key < kKeys; ++key) terms[key] = to_floats(unmix<kRows>(sums[key]));
  store_scores<kRows>(terms, factors, add, scores);
}

// The keys that a score kernel takes together. Their scores fill whole vectors, and give the 8 or
// more independent sums that two FMA units with a latency of 4 cycles need to stay busy.
template <int kRows>
constexpr int kScoreGroupKeys = larger(8, kLanes) / kRows;

}  // namespace
}  // namespace splitcore
