#pragma once

#include <span>

#include "attention/call/call_memory.h"
#include "splitcore/gradients.h"

namespace splitcore {

// A merge whose first part has been checked, for callers that must learn the result's shape before
// they can allocate it. It borrows `parts`.
class PendingMerge {
 public:
  explicit PendingMerge(std::span<const PartialResult> parts);

  const Dims& output_shape() const { return parts_.front().out.shape; }

  // Checks the other arguments and merges, as `merge` does.
  void run(const Outputs& outputs, Executor* executor, CudaStream stream) const;
  // The same for `merge_backward`.
  void run_backward(const OutputGradients& incoming, std::span<const Outputs> gradients,
                    Executor* executor) const;

 private:
  void check_parts(CallMemory& memory) const;

  std::span<const PartialResult> parts_;
};

}  // namespace splitcore
