#pragma once

#include <optional>
#include <span>

#include "cpu/tiling.h"
#include "cuda/task_table.h"
#include "plan/passes.h"

namespace splitcore {

// A workload, shared between the workers of the CPU or of a GPU.
struct SharedWork {
  Tiling tiling;  // For a GPU, only its shape and its model count.
  Passes passes = {};
  std::optional<cuda::TaskTable> gpu_tasks = {};

  Device device() const { return gpu_tasks ? Device::kCuda : Device::kCpu; }
  bool is_for(Device device, const HeadShape& shape, int workers) const;
  // The memory of the lists that grow with the problem.
  size_t bytes() const;
  size_t workspace_bytes(int64_t batch) const;
  // `workspace` is empty, or of at least `workspace_bytes`.
  void run(const AttentionCall& call, std::span<std::byte> workspace, Executor& executor,
           CudaStream stream) const;
};

SharedWork share_work(const Workload& workload, int64_t shared_keys, Device device,
                      const HeadShape& shape, int workers);

}  // namespace splitcore
