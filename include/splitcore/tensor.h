// Borrowed views of tensors, with their dtypes, shapes and layouts.
#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <type_traits>

namespace splitcore {

/// The type of a tensor's elements.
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
  kFloat8E8M0,      ///< The scale of an MX block: byte e means 2^(e - 127), and 255 is NaN.
  kInt4,            ///< One signed 4-bit integer per byte, in the low four bits.
  kFloat4E2M1,      ///< One 4-bit float per byte, in the low four bits.
  kInt4Pair,        ///< Two signed 4-bit integers per byte, the first in the low four bits.
  kFloat4E2M1Pair,  ///< Two 4-bit floats per byte, the first in the low four bits.
};

/// Where a tensor's memory is: on the host, or on an NVIDIA GPU.
enum class Device : uint8_t { kCpu, kCuda };

/// The axis order of q, k, v and the output. The width is the head dimension.
enum class Layout : uint8_t {
  kBhsd,  ///< [batch, heads, tokens, width]
  kBshd,  ///< [batch, tokens, heads, width]
  kThd,   ///< [tokens, heads, width], with the sequences packed end to end
};

/// A shape or a set of strides: one integer for each of up to `kMaxRank` axes, held by value.
class Dims {
 public:
  static constexpr int kMaxRank = 8;

  Dims() = default;
  /// Copies the values. Throws `Error` if there are more than `kMaxRank`.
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

/// Returns the strides, in elements, of a contiguous array whose last axis varies fastest.
Dims contiguous_strides(const Dims& shape);

/// A borrowed view of a tensor: the caller owns the memory, and keeps it alive. Strides count
/// elements, and may be zero or negative. Use it through the aliases `TensorView`, which is
/// read-only, and `MutableTensorView`.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;  ///< The element whose indices are all 0.
  DType dtype = DType::kFloat32;
  Dims shape;
  Dims strides;
  Device device = Device::kCpu;

  BasicTensorView() = default;
  /// Views a contiguous array on the CPU.
  BasicTensorView(Void* data, DType dtype, const Dims& shape)
      : BasicTensorView(data, dtype, shape, contiguous_strides(shape)) {}
  /// Views an array with any strides, on either device.
  BasicTensorView(Void* data, DType dtype, const Dims& shape, const Dims& strides,
                  Device device = Device::kCpu)
      : data(data), dtype(dtype), shape(shape), strides(strides), device(device) {}

  /// Converts a mutable view to a read-only one.
  template <std::same_as<void> Mutable>
  BasicTensorView(const BasicTensorView<Mutable>& view) requires std::is_const_v<Void>
      : BasicTensorView(view.data, view.dtype, view.shape, view.strides, view.device) {}
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace splitcore
