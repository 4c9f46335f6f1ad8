#include "splitcore/attention.h"

#include <memory>
#include <vector>

#include "api/check_call.h"
#include "core/stated_limits.h"
#include "cpu/run_schedule.h"
#include "kernels/dispatch.h"
#include "runtime/executor.h"

namespace splitcore {
namespace {

struct CallPlan {
  std::vector<Band> bands;
  Tiling tiling;
  Schedule schedule;

  bool serves(const AttentionCall& call, const KernelTable& kernels, int workers) const {
    if (tiling.kernels != &kernels || tiling.model.workers != workers ||
        tiling.shape != HeadShape::of(call) || std::ssize(bands) != call.batch) {
      return false;
    }
    for (int64_t index = 0; index < call.batch; ++index) {
      if (bands[index] != call.band(index)) return false;
    }
    return true;
  }
};

// A model's layers make the same call one after another, so each thread keeps its last plan.
std::shared_ptr<const CallPlan> plan_for(const AttentionCall& call, int workers) {
  thread_local std::shared_ptr<const CallPlan> last;
  const KernelTable& kernels = active_kernels();
  if (last && last->serves(call, kernels, workers)) return last;

  std::vector<Band> bands(call.batch);
  for (int64_t index = 0; index < call.batch; ++index) bands[index] = call.band(index);
  const Tiling tiling(kernels, HeadShape::of(call), workers);
  Schedule schedule = make_schedule({bands, call.k.heads, call.group}, tiling.model);
  last = std::make_shared<const CallPlan>(CallPlan{std::move(bands), tiling, std::move(schedule)});
  return last;
}

}  // namespace

Dims output_shape(const Inputs& inputs) {
  check_inputs(inputs);
  Dims shape = inputs.q.shape;
  shape[shape.rank() - 1] = inputs.v.shape[shape.rank() - 1];
  return shape;
}

void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options) {
  const AttentionCall call =
      check_call(inputs, outputs, options.sequences, options.mask, options.scoring);
  Executor& executor = executor_or_default(options.executor);
  const auto plan = plan_for(call, task_count(executor, kMaxWorkers));
  run_schedule(plan->schedule, plan->tiling, call, {}, executor);
}

}  // namespace splitcore
