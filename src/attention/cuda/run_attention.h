#pragma once

#include <cstddef>
#include <span>

#include "attention/cuda/task_table.h"
#include "attention/plan/head_shape.h"

namespace splitcore::cuda {

size_t workspace_bytes(const GpuPlan& plan, const Passes& passes, const HeadShape& shape,
                       int64_t batch);

// Queues the call. `memory` is empty, or GPU memory of at least `workspace_bytes`.
void run_attention(const GpuPlan& plan, const Passes& passes, const AttentionCall& call,
                   std::span<std::byte> memory, CudaStream stream);

}  // namespace splitcore::cuda
