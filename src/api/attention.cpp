#include "splitcore/attention.h"

#include <vector>

#include "api/check_call.h"
#include "cpu/run_schedule.h"
#include "kernels/dispatch.h"
#include "runtime/executor.h"
#include "core/stated_limits.h"

namespace splitcore {

Dims output_shape(const Inputs& inputs) {
  check_inputs(inputs);
  Dims shape = inputs.q.shape;
  shape[shape.rank() - 1] = inputs.v.shape[shape.rank() - 1];
  return shape;
}

void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options) {
  const AttentionCall call =
      check_call(inputs, outputs, options.sequences, options.mask, options.scoring);
  std::vector<Band> bands;
  bands.reserve(call.batch);
  for (int64_t index = 0; index < call.batch; ++index) {
    bands.emplace_back(options.mask, index, call.queries.length(index), call.keys.length(index));
  }
  Executor& executor = executor_or_default(options.executor);
  const HeadShape shape{static_cast<int>(call.q.width), static_cast<int>(call.v.width), call.k.dtype};
  const Tiling tiling(active_kernels(), shape, task_count(executor, kMaxWorkers));
  run_schedule(make_schedule({bands, call.k.heads, call.group}, tiling.model), tiling, call, {},
               executor);
}

}  // namespace splitcore
