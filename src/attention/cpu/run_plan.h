// Runs a plan on the CPU: lays out its workspace, and starts the tasks of each pass.
#pragma once

#include <cstddef>
#include <span>

#include "attention/cpu/tiling.h"
#include "attention/plan/passes.h"

namespace splitcore {

// The part of an `AttentionPlan` that only the CPU needs.
struct CpuPlan {
  CpuPlan(const Tiling& tiling, const Passes& passes, int64_t batch);

  Tiling tiling;
  int merged_rows = 0;        // See `ItemRunner`.
  int64_t scratch_bytes = 0;  // One task's scratch memory, in whole pages.
  // The size of a workspace that the caller provides, which has scratch memory for every worker.
  size_t workspace_bytes = 0;
  // The size of the workspace that the calling thread keeps, which has scratch memory for one task.
  size_t own_workspace_bytes = 0;
};

// Runs a checked call that fits the plan. If `memory` is not empty, it has at least
// `plan.workspace_bytes`, and nothing is allocated.
void run_on_cpu(const CpuPlan& plan, const Passes& passes, const AttentionCall& call,
                std::span<std::byte> memory, Executor& executor);

}  // namespace splitcore
