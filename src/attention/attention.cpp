// The entry points of attention. A call is checked (call/), planned (plan/) and run (cpu/ or
// cuda/).
#include "attention/attention.h"

#include "attention/call/check_blocks.h"
#include "attention/call/check_call.h"
#include "attention/call/check_problem.h"
#include "attention/last_plan.h"

namespace splitcore {

PendingAttention::PendingAttention(const Inputs& inputs)
    : inputs_(inputs), call_(check_operands(inputs)) {}

Dims PendingAttention::output_shape() const { return result_shape(inputs_, call_); }

void PendingAttention::run(const Outputs& outputs, const AttentionOptions& options,
                           const std::optional<MutableTensorView>& out_residue,
                           const PartialBlocks* partial_blocks) {
  CallMemory memory("q", inputs_.q.data);
  if (out_residue) {
    check_tensor("out_residue", *out_residue, {DType::kBFloat16});
    check_shape("out_residue", out_residue->shape, output_shape());
    memory.add_output("out_residue", *out_residue);
    call_.out_residue = as_rows(*out_residue, AxisOrder::of(inputs_.layout));
  }
  check_options(inputs_, outputs,
                {options.sequences, {options.mask, partial_blocks}, options.scoring}, memory,
                call_);
  plan_of_call(call_, options)->run(call_, {}, options.executor, options.stream);
}

void PendingAttention::run(const AttentionPlan& plan, const Outputs& outputs,
                           const RunOptions& options) {
  const Problem& problem = plan.problem();
  check_fits_problem(problem, plan.device(), call_, options.sequences);
  CallMemory memory("q", inputs_.q.data);
  if (const std::span<std::byte> workspace = options.workspace; workspace.data() != nullptr) {
    if (workspace.size() < plan.workspace_bytes()) {
      fail("workspace has ", workspace.size(), " bytes; expected at least ",
           plan.workspace_bytes());
    }
    memory.add_output(
        "workspace", {workspace.data(), DType::kUInt8, {std::ssize(workspace)}, {1}, call_.device});
  }
  const MaskParts mask{problem.mask, options.tree ? options.tree : problem.mask.tree,
                       options.keep ? options.keep : problem.mask.keep};
  check_options(inputs_, outputs,
                {options.sequences, mask, options.scoring, {problem.q_lens, problem.kv_lens}},
                memory, call_);
  if (const BlockMask* blocks = plan.blocks()) {
    check_blocks_fit(blocks->shape(), blocks->size(), call_);
  }
  plan.run(call_, options.workspace, options.executor, options.stream);
}

Dims output_shape(const Inputs& inputs) { return PendingAttention(inputs).output_shape(); }

void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options) {
  PendingAttention(inputs).run(outputs, options);
}

Plan::Plan(Problem problem, const PlanOptions& options)
    : plan_(AttentionPlan::from_user(std::move(problem), options)) {}

void Plan::run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options) const {
  PendingAttention(inputs).run(*plan_, outputs, options);
}

std::vector<int64_t> Plan::worker_costs() const { return plan_->worker_costs(); }

size_t Plan::workspace_bytes() const { return plan_->workspace_bytes(); }

}  // namespace splitcore
