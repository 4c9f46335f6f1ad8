#include "splitcore/plan.h"

#include "api/check_call.h"
#include "api/plan_state.h"
#include "core/check.h"
#include "core/overlap.h"
#include "core/stated_limits.h"
#include "cpu/run_schedule.h"
#include "kernels/dispatch.h"
#include "runtime/executor.h"

namespace splitcore {
namespace {

HeadShape check_problem(const Problem& problem) {
  const int64_t batch = std::ssize(problem.q_lens);
  check_between("the batch size", batch, 0, kMaxBatch);
  check_lengths("q_lens", problem.q_lens, batch, kMaxTokens);
  check_lengths("kv_lens", problem.kv_lens, batch, kMaxTokens);
  check_heads(problem.q_heads, problem.kv_heads);
  const int64_t v_dim = problem.v_dim.value_or(problem.head_dim);
  check_between("head_dim", problem.head_dim, 1, kMaxWidth);
  check_between("v_dim", v_dim, 1, kMaxWidth);
  check_dtype("the plan", problem.dtype, kComputeDTypes);
  check_band(problem.mask, batch);
  return {static_cast<int>(problem.head_dim), static_cast<int>(v_dim), problem.dtype, problem.kv_heads, problem.q_heads / problem.kv_heads};
}

template <class Exception = Error, class Value>
void check_as_planned(std::string_view what, Value given, Value planned) {
  if (given != planned) fail<Exception>(what, " is ", given, "; the plan expected ", planned);
}

// Runs before the general checks, so that a mismatch is blamed on the plan and not on its lengths.
void check_fits_plan(const detail::PlanState& plan, const Inputs& inputs,
                     const Sequences& sequences) {
  const Problem& problem = plan.problem;
  const AxisOrder axes = AxisOrder::of(inputs.layout);
  const RowArray q = as_rows(inputs.q, axes);
  const RowArray v = as_rows(inputs.v, axes);
  const int64_t batch = std::ssize(problem.q_lens);
  if (inputs.layout != Layout::kThd) check_as_planned("the batch size", q.batch, batch);
  check_as_planned("the number of query heads", q.heads, problem.q_heads);
  check_as_planned("the number of KV heads", v.heads, problem.kv_heads);
  check_as_planned("the width of q", q.width, problem.head_dim);
  check_as_planned("the width of v", v.width, int64_t{plan.tiling.shape.v_width});
  check_as_planned<TypeError>("the dtype of q", q.dtype, problem.dtype);

  if (sequences.q_lens && !std::ranges::equal(*sequences.q_lens, problem.q_lens)) {
    fail("q_lens differs from the plan's; expected the planned lengths");
  }
  if (!sequences.kv_lens) return;
  check_lengths("kv_lens", *sequences.kv_lens, batch, kMaxTokens);
  for (int64_t index = 0; index < batch; ++index) {
    if ((*sequences.kv_lens)[index] > problem.kv_lens[index]) {
      fail("kv_lens[", index, "] is ", (*sequences.kv_lens)[index],
           "; the plan expected at most ", problem.kv_lens[index]);
    }
  }
}

}  // namespace

Plan::Plan(Problem problem, const PlanOptions& options) {
  const HeadShape shape = check_problem(problem);
  if (options.device != Device::kCpu) fail("device is 'cuda'; expected 'cpu' in this build");
  const int64_t workers = options.workers.value_or(get_num_threads());
  check_between("workers", workers, 1, kMaxWorkers);

  std::vector<Band> bands;
  bands.reserve(problem.q_lens.size());
  for (int64_t index = 0; index < std::ssize(problem.q_lens); ++index) {
    bands.emplace_back(problem.mask, index, problem.q_lens[index], problem.kv_lens[index]);
  }
  const Tiling tiling(active_kernels(), shape, static_cast<int>(workers));
  Schedule schedule =
      make_schedule({bands, problem.kv_heads, problem.q_heads / problem.kv_heads}, tiling.model);
  state_ = std::make_shared<const detail::PlanState>(
      detail::PlanState{std::move(problem), tiling, std::move(schedule)});
}

void Plan::run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options) const {
  const Problem& problem = state_->problem;
  check_inputs(inputs);
  check_fits_plan(*state_, inputs, options.sequences);
  Sequences sequences = options.sequences;
  sequences.q_lens = problem.q_lens;
  if (!sequences.kv_lens) sequences.kv_lens = problem.kv_lens;
  const AttentionCall call = check_call(inputs, outputs, sequences, problem.mask, options.scoring);

  if (const std::span<std::byte> memory = options.workspace; memory.data() != nullptr) {
    if (memory.size() < workspace_bytes()) {
      fail("workspace has ", memory.size(), " bytes; expected at least ", workspace_bytes());
    }
    const TensorView bytes(memory.data(), DType::kBool, {std::ssize(memory)});
    check_not_overwritten(outputs, "workspace", bytes);
    for_each_input(inputs, problem.mask, options.scoring,
                   [&](std::string_view name, const TensorView& input) {
                     check_disjoint("workspace", bytes, name, input);
                   });
  }
  run_schedule(state_->schedule, state_->tiling, call, options.workspace,
               executor_or_default(options.executor));
}

std::vector<int64_t> Plan::worker_costs() const { return state_->schedule.worker_costs; }

size_t Plan::workspace_bytes() const {
  return splitcore::workspace_bytes(state_->schedule, state_->tiling,
                                    std::ssize(state_->problem.q_lens));
}

}  // namespace splitcore
