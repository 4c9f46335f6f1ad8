#include "split/fused_axes.h"

namespace splitcore {

// NOLINTNEXTLINE(*-member-init): only the first `count_` axes are read.
FusedAxes::FusedAxes(const RawView& view, Range axes) {
  int64_t dense_stride = view.element_bytes;
  for (int64_t axis = std::ssize(view.shape) - 1; axis >= axes.begin; --axis) {
    const int64_t size = view.shape[axis];
    const int64_t stride = view.strides_bytes.empty() ? dense_stride : view.strides_bytes[axis];
    dense_stride *= size;
    if (axis >= axes.end || size == 1) continue;
    if (count_ > 0 && stride == axes_[count_ - 1].size * axes_[count_ - 1].stride_bytes) {
      axes_[count_ - 1].size *= size;
    } else {
      axes_[count_++] = {size, stride};
    }
  }
  if (count_ == 0) axes_[count_++] = {1, view.element_bytes};
}

}  // namespace splitcore
