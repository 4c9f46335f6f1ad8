// Attention for callers that must learn the result's shape before they can allocate it, as the
// Python binding must. Each input is still checked only once.
#pragma once

#include <span>

#include "attention/attention_plan.h"

namespace splitcore {

// An attention call whose operands have been checked. It borrows `inputs`.
class PendingAttention {
 public:
  explicit PendingAttention(const Inputs& inputs);

  Dims output_shape() const;

  // Each of these checks the other arguments and runs the call, as `attention` or `Plan::run` does.
  // `out_residue` is bfloat16 and shaped like the result: see `AttentionCall::out_residue`.
  void run(const Outputs& outputs, const AttentionOptions& options,
           const std::optional<MutableTensorView>& out_residue = {},
           const PartialBlocks* partial_blocks = nullptr);
  void run(const AttentionPlan& plan, const Outputs& outputs, const RunOptions& options);

 private:
  const Inputs& inputs_;
  AttentionCall call_;
};

}  // namespace splitcore
