#include "splitcore/tensor.h"

#include "core/check.h"

namespace splitcore {

Dims::Dims(std::span<const int64_t> values) : rank_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) {
    fail("a tensor has ", values.size(), " axes; expected at most ", kMaxRank);
  }
  std::ranges::copy(values, values_.begin());
}

Dims contiguous_strides(const Dims& shape) {
  Dims strides = shape;
  int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, shape[axis], &stride)) {
      fail("a tensor has shape ", shape, "; expected fewer than 2^63 elements");
    }
  }
  return strides;
}

}  // namespace splitcore
