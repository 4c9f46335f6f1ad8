#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// How scores, [key][kRows], fall into vectors, so that one kernel can serve panels of any size. A
// group of kKeys keys fills kVectors whole vectors, or kFloats floats. With at least kLanes rows,
// a group is one key in one or more vectors. With fewer rows, it is several keys in one vector.
template <int kRows>
struct ScoreLayout {
  static constexpr int kVectors = larger(kRows / kLanes, 1);
  static constexpr int kKeys = larger(kLanes / kRows, 1);
  static constexpr int kFloats = kVectors * kLanes;

  // The key that each lane holds, counted from the first of its group.
  SPLITCORE_INLINE static IntVec lane_keys() { return lane_indices() / kRows; }

  // Reduces one vector over its keys with `combine`. Every lane gets the result for its own row.
  template <int kDistance = kRows, class Combine>
  SPLITCORE_INLINE static Vec across_keys(Vec value, const Combine& combine) {
    if constexpr (kDistance >= kLanes) {
      return value;
    } else {
      return across_keys<2 * kDistance>(combine(value, swap_lanes<kDistance>(value)), combine);
    }
  }
  SPLITCORE_INLINE static Vec total(Vec value) {
    return across_keys(value, [](Vec a, Vec b) { return a + b; });
  }
  SPLITCORE_INLINE static Vec greatest(Vec value) {
    return across_keys(value, [](Vec a, Vec b) { return maximum(a, b); });
  }
};

// The greatest scores of a prefill panel's rows, which a score kernel notes while the scores are
// still in its registers. A NaN does not count.
template <int kVectors>
class RowMaxima {
 public:
  SPLITCORE_INLINE RowMaxima() {
    SPLITCORE_UNROLL
    for (Vec& greatest : greatest_) greatest = splat(-kInfinity);
  }

  // Notes one key's scores for the rows in vector v.
  SPLITCORE_INLINE void note(int v, Vec scores) { greatest_[v] = maximum(scores, greatest_[v]); }

  SPLITCORE_INLINE void store_unless_null(float* maxima) const {
    if (maxima == nullptr) return;
    SPLITCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) store(maxima + v * kLanes, greatest_[v]);
  }

 private:
  Vec greatest_[kVectors];
};

}  // namespace
}  // namespace splitcore
