#include <string>

#include "api/check_call.h"
#include "api/check_device.h"
#include "core/check.h"
#include "core/stated_limits.h"
#include "cpu/merge_results.h"
#include "cuda/merge_results.h"
#include "runtime/executor.h"

namespace splitcore {

void merge(std::span<const PartialResult> parts, const Outputs& outputs, Executor* executor,
           CudaStream stream) {
  if (parts.empty()) fail("outs is empty; expected at least one result to merge");
  const TensorView& first = parts.front().out;
  check_tensor("outs[0]", first, kComputeDTypes);
  if (first.shape.rank() == 0) fail("outs[0] has no axes; expected at least a width");
  check_between("the width of outs[0]", first.shape[first.shape.rank() - 1], 1, kMaxWidth);
  check_outputs(outputs, first.shape, first.dtype);
  Placement placement("outs[0]", first.device);
  const Dims row_shape(std::span(first.shape.begin(), first.shape.end() - 1));
  for (size_t index = 0; index < parts.size(); ++index) {
    const auto check_part = [&](const char* list, const TensorView& tensor, DType dtype,
                                const Dims& shape) {
      const std::string text = std::string(list) + "[" + std::to_string(index) + "]";
      const Name name(text);
      check_tensor(name, tensor, {dtype});
      check_shape(name, tensor.shape, shape);
      placement.add(name, tensor);
      check_not_overwritten(outputs, name, tensor);
    };
    check_part("outs", parts[index].out, first.dtype, first.shape);
    check_part("lses", parts[index].lse, DType::kFloat32, row_shape);
  }
  placement.add(outputs);
  if (placement.device() == Device::kCuda) {
    cuda::merge_results(parts, outputs, {placement.gpu(), stream});
  } else {
    merge_results(parts, outputs, executor_or_default(executor));
  }
}

}  // namespace splitcore
