#pragma once

#include <cstddef>
#include <span>

#include "attention/cuda/task_table.h"
#include "attention/plan/head_shape.h"

namespace splitcore::cuda {

size_t workspace_bytes(const GpuPlan& plan, const Passes& passes, const HeadShape& shape,
                       int64_t batch);

// Queues all of a call's work on `stream`. `memory` is the caller's workspace, with at least
// `workspace_bytes` of GPU memory. If it is empty, the call allocates its own.
void run_attention(const GpuPlan& plan, const Passes& passes, const AttentionCall& call,
                   std::span<std::byte> memory, CudaStream stream);

}  // namespace splitcore::cuda
