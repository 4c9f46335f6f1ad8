// Fixed permutations of lanes, for any number of lanes. The compiler picks the instructions.
#pragma once

#include "simd/vector.h"

namespace splitcore {
namespace {

// Lane i of the result is lane i ^ kDistance of `value`.
template <int kDistance>
SPLITCORE_INLINE Vec swap_lanes(Vec value) {
  return shuffle(value, value, [](int lane) { return lane ^ kDistance; });
}

SPLITCORE_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr int kHalf = kLanes / 2;
  SPLITCORE_UNROLL
  for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    Vec zipped[kLanes];
    SPLITCORE_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      const Vec a = rows[i];
      const Vec b = rows[i + kHalf];
      zipped[2 * i] = shuffle(a, b, [](int lane) { return lane / 2 + lane % 2 * kLanes; });
      zipped[2 * i + 1] =
          shuffle(a, b, [](int lane) { return kHalf + lane / 2 + lane % 2 * kLanes; });
    }
    SPLITCORE_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Adds up kCount sums whose terms are spread over the lanes, and returns sum i in lane i. Each of
// `vectors` holds the terms of kShared sums, which is 1, 2 or 4: lane l has a term of its sum
// l % kShared.
template <int kShared = 1, int kCount = kLanes>
SPLITCORE_INLINE Vec sum_each(const Vec* vectors) {
  if constexpr (kCount == kShared) {
    return *vectors;
  } else {
    const Vec a = sum_each<kShared, kCount / 2>(vectors);
    const Vec b = sum_each<kShared, kCount / 2>(vectors + kCount / 2 / kShared);
    // The first two rounds stay within each four lanes, where shuffles are cheapest. The later ones
    // add neighbouring groups of four.
    constexpr auto kFirstTerm = [](int lane) {
      if (kCount == 2) return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * kLanes;
      if (kCount == 4) return lane / 4 * 4 + lane % 2 + lane % 4 / 2 * kLanes;
      return lane / 4 * 8 + lane % 4;
    };
    return shuffle(a, b, kFirstTerm) + shuffle(a, b, [](int lane) {
             return decltype(kFirstTerm){}(lane) + (kCount <= 4 ? 2 : 4);
           });
  }
}

}  // namespace
}  // namespace splitcore
