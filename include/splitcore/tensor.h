#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

namespace splitcore {

enum class DType : uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat64,
  kBool,
  kInt32,
  kInt64,
  kUInt8,
  kInt8,
  kFloat8E4M3,
  kFloat8E5M2,
  kFloat8E8M0,
  kInt4,            ///< One in the low half of each byte, as is ...
  kFloat4E2M1,      ///< ... this.
  kInt4Pair,        ///< Two in each byte, the first in the low half, as are ...
  kFloat4E2M1Pair,  ///< ... these.
};

enum class Device : uint8_t { kCpu, kCuda };

/// Axis order of q, k, v and the output.
enum class Layout : uint8_t {
  kBhsd,  ///< [batch, heads, tokens, width]
  kBshd,  ///< [batch, tokens, heads, width]
  kThd,   ///< [tokens, heads, width], the sequences packed end to end
};

/// A shape or a set of strides.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  explicit Dims(std::span<const int64_t> values);
  Dims(std::initializer_list<int64_t> values) : Dims(std::span(values.begin(), values.size())) {}

  int rank() const { return rank_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return values_.data() + rank_; }
  int64_t operator[](int axis) const { return values_[axis]; }
  int64_t& operator[](int axis) { return values_[axis]; }
  bool operator==(const Dims& other) const { return std::ranges::equal(*this, other); }

 private:
  std::array<int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

/// The strides of a dense array whose last axis varies fastest.
Dims contiguous_strides(const Dims& shape);

/// Borrowed memory. Strides count elements, and may be zero or negative.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;
  Device device = Device::kCpu;

  BasicTensorView() = default;
  BasicTensorView(Void* data, DType dtype, const Dims& shape)
      : BasicTensorView(data, dtype, shape, contiguous_strides(shape)) {}
  BasicTensorView(Void* data, DType dtype, const Dims& shape, const Dims& strides,
                  Device device = Device::kCpu)
      : data(data), dtype(dtype), shape(shape), strides(strides), device(device) {}

  template <std::same_as<void> Mutable>
  BasicTensorView(const BasicTensorView<Mutable>& view) requires std::is_const_v<Void>
      : BasicTensorView(view.data, view.dtype, view.shape, view.strides, view.device) {}
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace splitcore
