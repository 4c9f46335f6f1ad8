#pragma once

#include <memory>
#include <span>
#include <variant>
#include <vector>

#include "attention/cpu/run_plan.h"
#include "attention/cuda/run_attention.h"
#include "attention/plan/passes.h"
#include "splitcore/plan.h"

namespace splitcore {

// A problem, the division of its work between workers, and what the CPU or a GPU needs to run it.
// The public `Plan` points to one of these, and a call without a plan makes one for itself.
//
// A plan is immutable. It owns all that it keeps, except that the `tree` and `keep` of its
// problem's mask are the caller's.
class AttentionPlan {
 public:
  // The problem must have passed `check_problem`, or come from a checked call. `blocks` takes the
  // place of the blocks in the problem's mask, which the plan does not keep.
  AttentionPlan(Problem problem, Device device, int workers,
                std::unique_ptr<const BlockMask> blocks = nullptr);

  // Checks a user's problem and options, and plans them.
  static std::shared_ptr<const AttentionPlan> from_user(Problem problem,
                                                        const PlanOptions& options);

  // Runs a checked call that fits the problem. `workspace` is empty, or has `workspace_bytes`.
  void run(const AttentionCall& call, std::span<std::byte> workspace, Executor* executor,
           CudaStream stream) const;

  // Whether planning this call now would give this very plan. Neither may have a block mask.
  bool is_plan_of(const AttentionCall& call, bool batch_invariant, int workers) const;

  const Problem& problem() const { return problem_; }
  const BlockMask* blocks() const { return blocks_.get(); }  // Null without a block mask.
  const HeadShape& shape() const { return shape_; }
  // The problem as the planner takes it. The result borrows from this plan.
  Workload workload() const;
  const MachineModel& model() const { return model_; }
  const Passes& passes() const { return passes_; }
  Device device() const;
  // The name of the instruction set that the plan runs on, or "cuda".
  const char* kernels_name() const;

  // The modelled nanoseconds of each worker in use, over both passes.
  std::vector<int64_t> worker_costs() const;
  size_t workspace_bytes() const;
  // The bytes of the plan's own lists, which grow with the problem.
  size_t own_bytes() const;

 private:
  std::variant<CpuPlan, cuda::GpuPlan> plan_for_device(Device device, int workers);

  Problem problem_;
  std::unique_ptr<const BlockMask> blocks_;
  HeadShape shape_;
  std::vector<Band> bands_;
  // `plan_for_device` sets the next two while it makes `device_plan_`, so they must come before it.
  MachineModel model_;
  Passes passes_;
  std::variant<CpuPlan, cuda::GpuPlan> device_plan_;
};

}  // namespace splitcore
