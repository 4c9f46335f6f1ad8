#include "splitcore/split.h"

#include <sstream>
#include <utility>

#include "core/check.h"
#include "core/dtype.h"
#include "core/row_array.h"
#include "core/stated_limits.h"
#include "runtime/executor.h"
#include "runtime/instruction_set.h"
#include "split/checks.h"
#include "split/cpu/run_split.h"
#include "split/cuda/run_split.h"

namespace splitcore {

struct detail::SplitState {
  SplitProblem problem;
  SplitSchedule schedule;
};

namespace {

// Checks a tensor and returns it as a raw view. The view borrows the tensor's shape, and also
// `strides_bytes`, which this function fills.
template <class Void>
BasicRawView<Void> raw_view(const Name& name, const BasicTensorView<Void>& tensor, DType dtype,
                            Dims& strides_bytes) {
  check_tensor(name, tensor, {dtype});
  strides_bytes = tensor.strides;
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    strides_bytes[axis] = stride_bytes(tensor, axis);
  }
  return {tensor.data, traits(dtype).bytes, tensor.shape, strides_bytes, tensor.device};
}

}  // namespace

void split(const TensorView& x, const Cuts& cuts, std::span<const MutableTensorView> out,
           Executor* executor, CudaStream stream) {
  SplitPlan({x.shape.begin(), x.shape.end()}, traits(x.dtype).bytes, cuts, usual_workers(executor))
      .run(x, out, executor, stream);
}

SplitPlan::SplitPlan(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
                     std::optional<int64_t> workers) {
  SplitProblem problem = check_split_problem(std::move(shape), element_bytes, std::move(cuts));
  const int64_t max_workers = workers ? *workers : get_num_threads();
  check_between("workers", max_workers, 1, kMaxWorkers);
  SplitSchedule schedule = schedule_split(problem, max_workers);
  state_ = std::make_shared<const detail::SplitState>(
      detail::SplitState{std::move(problem), std::move(schedule)});
}

void SplitPlan::run(const TensorView& x, std::span<const MutableTensorView> out, Executor* executor,
                    CudaStream stream) const {
  std::vector<Dims> strides(out.size() + 1);
  const RawView input = raw_view("x", x, x.dtype, strides.back());
  std::vector<MutableRawView> outputs;
  outputs.reserve(out.size());
  for (size_t index = 0; index < out.size(); ++index) {
    outputs.push_back(
        raw_view(entry_name("out", index).c_str(), out[index], x.dtype, strides[index]));
  }
  run(input, outputs, executor, stream);
}

void SplitPlan::run(const RawView& x, std::span<const MutableRawView> out, Executor* executor,
                    CudaStream stream) const {
  const std::vector<std::byte*> outputs = check_split_arrays(state_->problem, x, out);
  const Placement placement = check_split_devices(x, out);
  if (placement.device() == Device::kCuda) {
    cuda::run_split(state_->schedule, x, outputs, {placement.gpu(), stream});
  } else {
    run_split(state_->schedule, *active_set().split, x, outputs, executor_or_default(executor));
  }
}

std::span<const int64_t> SplitPlan::sizes() const { return state_->problem.sizes; }

int64_t SplitPlan::axis() const { return state_->problem.axis; }

std::string SplitPlan::to_string() const {
  const auto& [problem, schedule] = *state_;
  std::ostringstream text;
  text << list_text(problem.shape) << " of " << problem.element_bytes << "-byte elements, axis "
       << problem.axis << " into " << problem.sizes.size() << "; " << schedule.rows << " x "
       << schedule.row_bytes() << " bytes, strategy " << name_of(schedule.strategy) << ", "
       << schedule.row_bands << " x " << schedule.column_bands() << " workers";
  return text.str();
}

}  // namespace splitcore
