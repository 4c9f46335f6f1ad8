#include "api/shared_work.h"

#include "core/bytes_of.h"
#include "cpu/run_passes.h"
#include "cuda/run_attention.h"
#include "kernels/dispatch.h"
#include "plan/gpu_model.h"

namespace splitcore {

bool SharedWork::is_for(Device device, const HeadShape& shape, int workers) const {
  return device == this->device() && tiling.kernels == &active_kernels() &&
         tiling.model.workers == workers && tiling.shape == shape;
}

size_t SharedWork::bytes() const {
  size_t total = bytes_of(passes.pool, passes.pool_starts);
  for (const Schedule* pass : {&passes.pooled, &passes.main}) {
    total += bytes_of(pass->items, pass->merges, pass->slices);
  }
  if (!gpu_tasks) return total;
  for (const cuda::PassTasks* pass : {&gpu_tasks->pooled, &gpu_tasks->main}) {
    total += bytes_of(pass->tasks, pass->merges);
  }
  return total;
}

size_t SharedWork::workspace_bytes(int64_t batch) const {
  return gpu_tasks ? cuda::workspace_bytes(*gpu_tasks, passes, tiling.shape, batch)
                   : splitcore::workspace_bytes(passes, tiling, batch);
}

void SharedWork::run(const AttentionCall& call, std::span<std::byte> workspace, Executor& executor,
                     CudaStream stream) const {
  if (gpu_tasks) {
    cuda::run_attention(*gpu_tasks, passes, call, workspace, stream);
  } else {
    run_passes(passes, tiling, call, workspace, executor);
  }
}

SharedWork share_work(const Workload& workload, int64_t shared_keys, Device device,
                      const HeadShape& shape, int workers) {
  SharedWork work{Tiling(active_kernels(), shape, workers)};
  MachineModel& model = work.tiling.model;
  if (device == Device::kCuda) model = gpu_model(shape, workers);
  work.passes = plan_passes(workload, shared_keys, model);
  if (device == Device::kCuda) {
    work.gpu_tasks = cuda::list_tasks(work.passes, model, workload.batch_invariant);
  }
  return work;
}

}  // namespace splitcore
