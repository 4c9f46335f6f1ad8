#include "splitcore/attention.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include <memory>
#include <vector>

#include "api/check_call.h"
#include "api/check_extras.h"
#include "api/check_inputs.h"
#include "api/shared_work.h"
#include "core/bytes_of.h"
#include "cuda/backend.h"
#include "runtime/executor.h"
#include "runtime/thread_buffer.h"

namespace splitcore {
namespace {

struct CallPlan {
  std::vector<Band> bands;
  int64_t shared_keys;
  bool batch_invariant;
  SharedWork work;

  bool has_bands_of(const AttentionCall& call) const {
    if (std::ssize(bands) != call.batch || shared_keys != call.shared_keys) return false;
    for (int64_t index = 0; index < call.batch; ++index) {
      if (bands[index] != call.band(index)) return false;
    }
    return true;
  }

  size_t bytes() const { return bytes_of(bands) + work.bytes(); }
};

// A model's layers make the same call one after another, so each thread keeps its last plan.
thread_local std::shared_ptr<const CallPlan> last_plan;

std::shared_ptr<const CallPlan> plan_for(const AttentionCall& call, bool batch_invariant,
                                         int workers) {
  const HeadShape shape = HeadShape::of(call);
  if (last_plan && last_plan->work.is_for(call.device, shape, workers) &&
      last_plan->batch_invariant == batch_invariant && last_plan->has_bands_of(call)) {
    return last_plan;
  }

  std::vector<Band> bands(call.batch);
  for (int64_t index = 0; index < call.batch; ++index) bands[index] = call.band(index);
  SharedWork work = share_work({bands, shape.kv_heads, shape.group, batch_invariant},
                               call.shared_keys, call.device, shape, workers);
  auto plan = std::make_shared<const CallPlan>(
      CallPlan{std::move(bands), call.shared_keys, batch_invariant, std::move(work)});
  last_plan = plan->bytes() <= kMostKeptPlanBytes ? plan : nullptr;
  return plan;
}

void run(const AttentionCall& call, const AttentionOptions& options) {
  if (options.batch_invariant && call.queries.is_open()) {
    fail(call.queries.gpu_lens != nullptr ? "q_lens is on a GPU" : "q_starts is on a GPU",
         "; expected q_lens on the CPU with batch_invariant");
  }
  Executor& executor = executor_or_default(options.executor);
  const int workers = call.device == Device::kCuda ? cuda::usual_workers(call.gpu)
                                                   : usual_workers(options.executor);
  plan_for(call, options.batch_invariant, workers)->work.run(call, {}, executor, options.stream);
}

}  // namespace

Dims output_shape(const Inputs& inputs) {
  AttentionCall call;
  check_inputs(inputs, call);
  return result_shape(inputs, call);
}

void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options) {
  run(check_call(inputs, outputs, options.sequences, options.mask, options.scoring), options);
}

void release_memory() {
  last_plan = nullptr;
  run_on_each_pool_thread(ThreadBuffer::release);
#ifdef __GLIBC__
  malloc_trim(0);  // Otherwise glibc keeps freed blocks of up to 32 MiB in its heap.
#endif
}

void detail::attention(const Inputs& inputs, const Outputs& outputs,
                       const AttentionOptions& options, const Extras& extras) {
  AttentionCall call =
      check_call(inputs, outputs, options.sequences, options.mask, options.scoring, {}, &extras);
  CallExtras checked = check_extras(extras, inputs, outputs, options, call);
  call.extras = &checked;
  run(call, options);
  if (!extras.weight_scale) return;
  // Against the final maximum, the rounding does not depend on where tiles begin.
  checked.rounding = {read_only(*checked.row_max), *extras.weight_scale};
  checked.row_max.reset();
  run(call, options);
}

}  // namespace splitcore
