// Splitting a tensor along one axis into contiguous copies. docs/split.md is the manual.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "splitcore/executor.h"
#include "splitcore/tensor.h"

namespace splitcore {

namespace detail {
struct SplitState;  // Private to the library.
}

/// Where to cut a tensor. Give either `sizes` or `pieces`. There may be at most 2^20 pieces.
struct Cuts {
  /// The length of each piece along the axis. One length may be -1, which takes what the others
  /// leave.
  std::vector<int64_t> sizes = {};
  /// A number of equal pieces, which must divide the length of the axis.
  std::optional<int64_t> pieces = {};
  /// The axis to cut. Negative values count from the end, so that -1 is the last axis.
  int64_t axis = 0;
};

/// A borrowed view of an array that has an element size in place of a dtype. Unlike a `TensorView`,
/// it may have up to 1024 axes, and elements of any size and alignment. Its shape and strides are
/// borrowed too. Use it through the aliases `RawView` and `MutableRawView`.
template <class Void>
struct BasicRawView {
  Void* data = nullptr;
  int64_t element_bytes = 0;
  std::span<const int64_t> shape = {};
  /// The stride of each axis, which may be zero or negative. Leave it empty for a contiguous array.
  std::span<const int64_t> strides_bytes = {};
  Device device = Device::kCpu;
};

using RawView = BasicRawView<const void>;
using MutableRawView = BasicRawView<void>;

/// Copies consecutive pieces of one axis of x into `out`, bit for bit. x may have any strides.
///
/// `out` has one tensor for each piece, with x's dtype, and with x's shape except along the axis.
/// The outputs must be contiguous, and must overlap neither x nor each other. Throws `Error` on bad
/// input, before anything is written.
void split(const TensorView& x, const Cuts& cuts, std::span<const MutableTensorView> out,
           Executor* executor = nullptr, CudaStream stream = nullptr);

/// A split that is planned once, for one shape and element size, and then run many times. A plan is
/// immutable, cheap to copy, and safe to run from several threads at once.
class SplitPlan {
 public:
  /// Plans the split of an array of this shape. `workers` is the most workers to use on the CPU,
  /// from 1 to 4096, and defaults to `get_num_threads()`. Throws `Error` on bad input.
  SplitPlan(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
            std::optional<int64_t> workers = {});

  /// Splits x as `split` does. x must have the planned shape and element size.
  void run(const TensorView& x, std::span<const MutableTensorView> out,
           Executor* executor = nullptr, CudaStream stream = nullptr) const;
  /// Splits a raw view, under the same rules. The outputs must have x's element size.
  void run(const RawView& x, std::span<const MutableRawView> out, Executor* executor = nullptr,
           CudaStream stream = nullptr) const;

  /// Returns the length of each piece, with any -1 replaced by the true length.
  std::span<const int64_t> sizes() const;
  /// Returns the axis that is cut, counted from the first axis.
  int64_t axis() const;
  /// Returns one line for people to read: the problem, the strategy and the grid of workers.
  std::string to_string() const;

 private:
  std::shared_ptr<const detail::SplitState> state_;
};

}  // namespace splitcore
