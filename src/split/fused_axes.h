#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/integers.h"
#include "splitcore/split.h"

namespace splitcore {

// Neighbouring axes of an array as one index, with as few axes as their strides allow.
class FusedAxes {
 public:
  struct Axis {
    int64_t size;
    int64_t stride_bytes;
  };
  // Each holds two or more of at most 2^56 elements.
  static constexpr int kMaxAxes = 56;

  // From a checked view that is not empty.
  FusedAxes(const RawView& view, Range axes);

  // Fastest first, and at least one.
  std::span<const Axis> axes() const { return {axes_, count_}; }
  const Axis& fastest() const { return axes_[0]; }
  bool is_dense(int64_t element_bytes) const {
    return count_ == 1 && fastest().stride_bytes == element_bytes;
  }

  SPLITCORE_HOST_DEVICE int64_t offset_bytes(int64_t index) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis + 1 < count_; ++axis) {
      offset += index % axes_[axis].size * axes_[axis].stride_bytes;
      index /= axes_[axis].size;
    }
    return offset + index * axes_[count_ - 1].stride_bytes;
  }

 private:
  Axis axes_[kMaxAxes];
  size_t count_ = 0;
};

}  // namespace splitcore
