#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// Scores [key][kRows] as steps of whole vectors. A wide panel's step is one key in several
// vectors; a narrow panel's is several keys in one vector.
template <int kRows>
struct ScoreLayout {
  static constexpr int kVectors = larger(kRows / kLanes, 1);
  static constexpr int kKeys = larger(kLanes / kRows, 1);
  static constexpr int kFloats = kVectors * kLanes;

  // Each lane's key within its step.
  SPLITCORE_INLINE static IntVec lane_keys() { return lane_indices() / kRows; }

  // Leaves in each lane the combination of all the lanes of its row.
  template <int kDistance = kRows, class Combine>
  SPLITCORE_INLINE static Vec across_keys(Vec value, const Combine& combine) {
    if constexpr (kDistance >= kLanes) {
      return value;
    } else {
      return across_keys<2 * kDistance>(combine(value, swap_lanes<kDistance>(value)), combine);
    }
  }
};

}  // namespace
}  // namespace splitcore
