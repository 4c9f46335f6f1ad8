#pragma once

#include <algorithm>
#include <cstdint>

namespace splitcore {

// The parts into which a batch-invariant row block's tiles are cut. They depend on the sequence
// alone, and are always merged in the same order, whichever workers compute them.
//
// The first 32 parts have `first_part_tiles` tiles each. After that the length doubles every 16
// parts, so the number of parts grows only with the logarithm of the sequence's length.
struct FixedParts {
  static constexpr int64_t kPartsPerDoubling = 16;

  int64_t first_part_tiles = 1;

  int64_t tiles_before(int64_t part) const {
    const int64_t doublings = std::max<int64_t>(part / kPartsPerDoubling - 1, 0);
    return first_part_tiles * (part - doublings * kPartsPerDoubling) << doublings;
  }
};

}  // namespace splitcore
