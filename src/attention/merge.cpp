#include "attention/merge.h"

#include <string>

#include "attention/call/call_memory.h"
#include "attention/cpu/merge_results.h"
#include "attention/cuda/merge_results.h"
#include "core/stated_limits.h"
#include "runtime/executor.h"

namespace splitcore {

PendingMerge::PendingMerge(std::span<const PartialResult> parts) : parts_(parts) {
  if (parts.empty()) fail("outs is empty; expected at least one result to merge");
  const TensorView& first = parts.front().out;
  check_tensor("outs[0]", first, kComputeDTypes);
  if (first.shape.rank() == 0) fail("outs[0] has no axes; expected at least a width");
  check_between("the width of outs[0]", first.shape[first.shape.rank() - 1], 1, kMaxWidth);
}

void PendingMerge::run(const Outputs& outputs, Executor* executor, CudaStream stream) const {
  const TensorView& first = parts_.front().out;
  CallMemory memory("outs[0]", first);
  check_outputs(outputs, first.shape, first.dtype, memory);
  for (size_t index = 0; index < parts_.size(); ++index) {
    const auto check_part = [&](const char* list, const TensorView& tensor, DType dtype,
                                const Dims& shape) {
      const std::string text = entry_name(list, index);
      const Name name(text);
      check_tensor(name, tensor, {dtype});
      check_shape(name, tensor.shape, shape);
      memory.add_input(name, tensor);
    };
    check_part("outs", parts_[index].out, first.dtype, first.shape);
    check_part("lses", parts_[index].lse, DType::kFloat32, without_last_axis(first.shape));
  }
  if (first.device == Device::kCuda) {
    cuda::merge_results(parts_, outputs, {memory.placement().gpu(), stream});
  } else {
    merge_results(parts_, outputs, executor_or_default(executor));
  }
}

void merge(std::span<const PartialResult> parts, const Outputs& outputs, Executor* executor,
           CudaStream stream) {
  PendingMerge(parts).run(outputs, executor, stream);
}

}  // namespace splitcore
