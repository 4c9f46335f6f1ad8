#pragma once

#include <cstddef>
#include <vector>

#include "core/dtype.h"
#include "splitcore/splitcore.h"

namespace splitcore::test {

// A contiguous tensor that owns exactly the bytes of its shape, so that AddressSanitizer sees any
// access past them.
class Tensor {
 public:
  Tensor(DType dtype, const Dims& shape) : dtype_(dtype), shape_(shape) {
    int64_t bytes = traits(dtype).bytes;
    for (const int64_t size : shape) bytes *= size;
    bytes_.resize(bytes);
  }

  MutableTensorView view() { return {bytes_.data(), dtype_, shape_}; }
  const Dims& shape() const { return shape_; }

  template <class T>
  std::span<T> all() {
    return {reinterpret_cast<T*>(bytes_.data()), bytes_.size() / sizeof(T)};
  }

  // The start of a row of a tensor with four axes.
  template <class T = float>
  T* row(int64_t a, int64_t b, int64_t c) {
    return all<T>().data() + ((a * shape_[1] + b) * shape_[2] + c) * shape_[3];
  }

 private:
  DType dtype_;
  Dims shape_;
  std::vector<std::byte> bytes_;
};

// Copies a tensor of four axes to one of another float dtype.
inline void convert(Tensor& from, Tensor& to) {
  const std::vector<int64_t> starts(from.shape()[0]);
  write_kv({to.view(), to.view()}, {from.view(), from.view(), starts});
}

}  // namespace splitcore::test
