#include "splitcore/plan.h"

#include "api/check_batch.h"
#include "api/check_call.h"
#include "api/check_device.h"
#include "api/check_inputs.h"
#include "api/plan_state.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/stated_limits.h"
#include "cuda/backend.h"
#include "runtime/executor.h"

namespace splitcore {
namespace {

HeadShape check_problem(const Problem& problem) {
  const int64_t batch = std::ssize(problem.q_lens);
  check_between("the batch size", batch, 0, kMaxBatch);
  check_lengths("q_lens", problem.q_lens, batch, kMaxTokens);
  check_between("shared_prefix_len", problem.shared_prefix_len, 0, kMaxTokens);
  check_lengths("kv_lens", problem.kv_lens, batch, kMaxTokens - problem.shared_prefix_len);
  check_heads(problem.q_heads, problem.kv_heads);
  const int64_t v_dim = problem.v_dim.value_or(problem.head_dim);
  check_between("head_dim", problem.head_dim, 1, kMaxWidth);
  check_between("v_dim", v_dim, 1, kMaxWidth);
  check_dtype("the plan", problem.dtype, kComputeDTypes);
  check_band(problem.mask, batch);
  if (problem.mask.tree) check_tensor("mask.tree", *problem.mask.tree, {DType::kBool});
  if (problem.mask.keep) check_tensor("mask.keep", *problem.mask.keep, {DType::kBool});
  return {static_cast<int>(problem.head_dim),
          static_cast<int>(v_dim),
          problem.dtype,
          problem.kv_format,
          problem.kv_heads,
          problem.q_heads / problem.kv_heads};
}

template <class Exception = Error, class Value>
void check_as_planned(std::string_view what, Value given, Value planned) {
  if (given != planned) fail<Exception>(what, " is ", given, "; the plan expected ", planned);
}

// Runs before the general checks, so that a mismatch is blamed on the plan and not on its lengths.
void check_fits_plan(const detail::PlanState& plan, const Inputs& inputs,
                     const Sequences& sequences) {
  const Problem& problem = plan.problem;
  AttentionCall call;
  check_inputs(inputs, call);
  if (inputs.q.data.device != plan.device()) {
    fail("q is on ", inputs.q.data.device, "; the plan expected ", plan.device());
  }
  const RowArray& q = call.q.data;
  const RowArray& v = call.own.v.data;
  const int64_t batch = std::ssize(problem.q_lens);
  if (!call.packed) check_as_planned("the batch size", q.batch, batch);
  check_as_planned("the number of query heads", q.heads, problem.q_heads);
  check_as_planned("the number of KV heads", v.heads, problem.kv_heads);
  // head_dim may leave out an extra part that is no wider than itself.
  if (q.width != problem.head_dim || call.qk_width() > 2 * q.width) {
    check_as_planned("the width of the dot product", call.qk_width(), problem.head_dim);
  }
  check_as_planned("the width of v", v.width, int64_t{plan.tiling.shape.v_width});
  check_as_planned("the length of the shared prefix", call.shared_keys, problem.shared_prefix_len);
  if (call.dtype) check_as_planned<TypeError>("the dtype", *call.dtype, problem.dtype);
  if (call.kv_format != problem.kv_format) {
    fail("the cache's format is ", name_of(call.kv_format), "; the plan expected kv_format ",
         name_of(problem.kv_format));
  }

  if (sequences.q_lens && !std::ranges::equal(*sequences.q_lens, problem.q_lens)) {
    fail("q_lens differs from the plan's; expected the planned lengths");
  }
  if (!sequences.kv_lens) return;
  check_lengths("kv_lens", *sequences.kv_lens, batch, kMaxTokens);
  for (int64_t index = 0; index < batch; ++index) {
    if ((*sequences.kv_lens)[index] > problem.kv_lens[index]) {
      fail("kv_lens[", index, "] is ", (*sequences.kv_lens)[index], "; the plan expected at most ",
           problem.kv_lens[index]);
    }
  }
}

}  // namespace

Plan::Plan(Problem problem, const PlanOptions& options) {
  const HeadShape shape = check_problem(problem);
  if (options.workers) check_between("workers", *options.workers, 1, kMaxWorkers);
  const int workers = options.workers                   ? static_cast<int>(*options.workers)
                      : options.device == Device::kCuda ? cuda::usual_workers(options.gpu)
                                                        : get_num_threads();
  const std::vector<Band> bands = bands_of(problem);
  SharedWork work = share_work({bands, shape.kv_heads, shape.group, problem.batch_invariant},
                               problem.shared_prefix_len, options.device, shape, workers);
  state_ = std::make_shared<const detail::PlanState>(
      detail::PlanState{std::move(work), std::move(problem)});
}

void Plan::run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options) const {
  const Problem& problem = state_->problem;
  check_fits_plan(*state_, inputs, options.sequences);
  const Sequences& sequences = options.sequences;
  const MaskParts mask{problem.mask, options.tree ? options.tree : problem.mask.tree,
                       options.keep ? options.keep : problem.mask.keep};
  const AttentionCall call = check_call(inputs, outputs, sequences, mask, options.scoring,
                                        {problem.q_lens, problem.kv_lens});

  if (const std::span<std::byte> memory = options.workspace; memory.data() != nullptr) {
    if (memory.size() < workspace_bytes()) {
      fail("workspace has ", memory.size(), " bytes; expected at least ", workspace_bytes());
    }
    const TensorView bytes(memory.data(), DType::kBool, {std::ssize(memory)});
    Placement("q", call.device, call.gpu).add("workspace", call.device, memory.data());
    check_not_overwritten(outputs, "workspace", bytes);
    for_each_input(inputs, sequences, mask, options.scoring,
                   [&](const Name& name, const TensorView& input) {
                     check_disjoint("workspace", bytes, name, input);
                   });
  }
  state_->run(call, options.workspace, executor_or_default(options.executor), options.stream);
}

std::vector<int64_t> Plan::worker_costs() const {
  std::vector<int64_t> costs = state_->passes.main.worker_costs;
  const std::vector<int64_t>& pooled = state_->passes.pooled.worker_costs;
  costs.resize(std::max(costs.size(), pooled.size()));
  for (size_t worker = 0; worker < pooled.size(); ++worker) costs[worker] += pooled[worker];
  return costs;
}

size_t Plan::workspace_bytes() const {
  return state_->workspace_bytes(std::ssize(state_->problem.q_lens));
}

}  // namespace splitcore
