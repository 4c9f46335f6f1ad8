#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/integers.h"
#include "splitcore/split.h"

namespace splitcore {

// Treats a range of an array's axes as one flat index. It drops axes of size 1, and fuses
// neighbouring axes where their strides allow, so that finding an offset takes few divisions.
class FusedAxes {
 public:
  struct Axis {
    int64_t size;
    int64_t stride_bytes;
  };
  // An array has at most 2^56 elements, and each axis that is kept at least doubles their number.
  static constexpr int kMaxAxes = 56;

  // `view` must have passed its checks, and must not be empty.
  FusedAxes(const RawView& view, Range axes);

  // The fused axes, with the fastest-varying first. There is always at least one.
  std::span<const Axis> axes() const { return {axes_, count_}; }
  const Axis& fastest() const { return axes_[0]; }
  bool is_dense(int64_t element_bytes) const {
    return count_ == 1 && fastest().stride_bytes == element_bytes;
  }

  // The offset of the element that has this flat index, in row-major order.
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
