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

void PendingMerge::check_parts(CallMemory& memory) const {
  const TensorView& first = parts_.front().out;
  for (size_t index = 0; index < parts_.size(); ++index) {
    const PartialResult& part = parts_[index];
    check_input({entry_name("outs", index)}, part.out, {first.dtype}, first.shape, memory);
    check_input({entry_name("lses", index)}, part.lse, {DType::kFloat32},
                without_last_axis(first.shape), memory);
  }
}

void PendingMerge::run(const Outputs& outputs, Executor* executor, CudaStream stream) const {
  const TensorView& first = parts_.front().out;
  CallMemory memory("outs[0]", first);
  check_outputs(outputs, first.shape, first.dtype, memory);
  check_parts(memory);
  if (first.device == Device::kCuda) {
    cuda::merge_results(parts_, outputs, {memory.placement().gpu(), stream});
  } else {
    merge_results(parts_, outputs, executor_or_default(executor));
  }
}

void PendingMerge::run_backward(const OutputGradients& incoming, std::span<const Outputs> gradients,
                                Executor* executor) const {
  const TensorView& first = parts_.front().out;
  if (first.device != Device::kCpu)
    fail("outs[0] is a CUDA tensor, which has no gradient; expected the CPU");
  if (gradients.size() != parts_.size()) {
    fail("gradients has ", gradients.size(), " entries; expected ", parts_.size(),
         ", one for each part");
  }
  for (size_t index = 0; index < gradients.size(); ++index) {
    CallMemory memory("outs[0]", first);
    check_outputs(gradients[index], first.shape, first.dtype, memory);
    check_parts(memory);
    check_incoming(incoming, first.shape, first.dtype, memory);
    for (const Outputs& earlier : gradients.first(index)) {
      memory.add_input("another part's gradient", earlier.out);
      if (earlier.lse) memory.add_input("another part's gradient", *earlier.lse);
    }
  }
  differentiate_merge(parts_, incoming, gradients, executor_or_default(executor));
}

void merge_backward(std::span<const PartialResult> parts, const OutputGradients& incoming,
                    std::span<const Outputs> gradients, Executor* executor) {
  PendingMerge(parts).run_backward(incoming, gradients, executor);
}

void merge(std::span<const PartialResult> parts, const Outputs& outputs, Executor* executor,
           CudaStream stream) {
  PendingMerge(parts).run(outputs, executor, stream);
}

}  // namespace splitcore
