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
struct SplitState;
}

/// Where to cut. Give `sizes` or `pieces`, and at most 2^20 of either.
struct Cuts {
  /// The length of each piece. One may be -1, for what the others leave.
  std::vector<int64_t> sizes = {};
  /// A number of equal pieces.
  std::optional<int64_t> pieces = {};
  /// Negative values count from the last axis.
  int64_t axis = 0;
};

/// Borrowed memory with elements of any size and alignment, and any number of axes.
template <class Void>
struct BasicRawView {
  Void* data = nullptr;
  int64_t element_bytes = 0;
  std::span<const int64_t> shape = {};
  /// May be zero or negative. Leave it empty for a contiguous array.
  std::span<const int64_t> strides_bytes = {};
  Device device = Device::kCpu;
};

using RawView = BasicRawView<const void>;
using MutableRawView = BasicRawView<void>;

/// Copies consecutive pieces of one axis, bit for bit. x may have any strides. The outputs must be
/// contiguous, and overlap neither x nor each other.
void split(const TensorView& x, const Cuts& cuts, std::span<const MutableTensorView> out,
           Executor* executor = nullptr, CudaStream stream = nullptr);

/// A split of one shape and element size. Immutable, cheap to copy, and safe to run from several
/// threads at once.
class SplitPlan {
 public:
  /// On the CPU it uses at most `workers`, from 1 to 4096; by default `get_num_threads()`.
  SplitPlan(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
            std::optional<int64_t> workers = {});

  void run(const TensorView& x, std::span<const MutableTensorView> out,
           Executor* executor = nullptr, CudaStream stream = nullptr) const;
  void run(const RawView& x, std::span<const MutableRawView> out, Executor* executor = nullptr,
           CudaStream stream = nullptr) const;

  /// The length of each piece, with none left to infer.
  std::span<const int64_t> sizes() const;
  /// Counted from the first axis.
  int64_t axis() const;
  /// One line for people to read: the problem, the strategy and the grid of workers.
  std::string to_string() const;

 private:
  std::shared_ptr<const detail::SplitState> state_;
};

}  // namespace splitcore
