#include "attention/attention_plan.h"

#include <algorithm>
#include <utility>

#include "attention/call/check_problem.h"
#include "attention/cuda/gpu_model.h"
#include "core/bytes_of.h"
#include "core/check.h"
#include "runtime/cuda/backend.h"
#include "runtime/executor.h"

namespace splitcore {
namespace {

std::vector<Band> bands_of(const Problem& problem) {
  std::vector<Band> bands(problem.q_lens.size());
  for (int64_t index = 0; index < std::ssize(bands); ++index) {
    bands[index] = {problem.mask, index, problem.q_lens[index],
                    problem.shared_prefix_len + problem.kv_lens[index]};
  }
  return bands;
}

}  // namespace

AttentionPlan::AttentionPlan(Problem problem, Device device, int workers,
                             std::unique_ptr<const BlockMask> blocks)
    : problem_(std::move(problem)),
      blocks_(std::move(blocks)),
      shape_(HeadShape::of(problem_)),
      bands_(bands_of(problem_)),
      device_plan_(plan_for_device(device, workers)) {
  problem_.mask.blocks.reset();
}

// Sets `model_` and `passes_`, and returns the device's part.
std::variant<CpuPlan, cuda::GpuPlan> AttentionPlan::plan_for_device(Device device, int workers) {
  if (device == Device::kCuda) {
    model_ = gpu_model(shape_, workers);
    passes_ = plan_passes(workload(), problem_.shared_prefix_len, model_);
    return cuda::list_tasks(passes_, model_);
  }
  Tiling tiling(active_set(), shape_);
  if (blocks_) tiling.shorten_segments_for(blocks_->planned_grid().size.keys);
  model_ = tiling.machine_model(workers);
  passes_ = plan_passes(workload(), problem_.shared_prefix_len, model_);
  return CpuPlan(tiling, passes_, std::ssize(bands_));
}

std::shared_ptr<const AttentionPlan> AttentionPlan::from_user(Problem problem,
                                                              const PlanOptions& options) {
  check_problem(problem);
  if (options.workers) check_between("workers", *options.workers, 1, kMaxWorkers);
  const int workers = options.workers                   ? static_cast<int>(*options.workers)
                      : options.device == Device::kCuda ? cuda::usual_workers(options.gpu)
                                                        : get_num_threads();
  auto blocks = problem.mask.blocks ? std::make_unique<const BlockMask>(problem) : nullptr;
  return std::make_shared<const AttentionPlan>(std::move(problem), options.device, workers,
                                               std::move(blocks));
}

void AttentionPlan::run(const AttentionCall& call, std::span<std::byte> workspace,
                        Executor* executor, CudaStream stream) const {
  if (const auto* cpu = std::get_if<CpuPlan>(&device_plan_)) {
    run_on_cpu(*cpu, passes_, call, workspace, executor_or_default(executor));
  } else {
    cuda::run_attention(std::get<cuda::GpuPlan>(device_plan_), passes_, call, workspace, stream);
  }
}

bool AttentionPlan::is_plan_of(const AttentionCall& call, bool batch_invariant, int workers) const {
  const auto* const cpu = std::get_if<CpuPlan>(&device_plan_);
  if (call.device != device() || (cpu != nullptr && cpu->tiling.set != &active_set()) ||
      workers != model_.workers || HeadShape::of(call) != shape_ ||
      batch_invariant != problem_.batch_invariant ||
      call.shared_keys != problem_.shared_prefix_len || call.batch != std::ssize(bands_)) {
    return false;
  }
  for (int64_t index = 0; index < call.batch; ++index) {
    if (bands_[index] != call.band(index)) return false;
  }
  return true;
}

Workload AttentionPlan::workload() const {
  return {bands_, shape_.kv_heads, shape_.group, problem_.batch_invariant, blocks()};
}

Device AttentionPlan::device() const {
  return std::holds_alternative<CpuPlan>(device_plan_) ? Device::kCpu : Device::kCuda;
}

const char* AttentionPlan::kernels_name() const {
  const auto* const cpu = std::get_if<CpuPlan>(&device_plan_);
  return cpu != nullptr ? cpu->tiling.set->name : "cuda";
}

std::vector<int64_t> AttentionPlan::worker_costs() const {
  std::vector<int64_t> costs = passes_.main.worker_costs;
  const std::vector<int64_t>& cascade = passes_.cascade.worker_costs;
  costs.resize(std::max(costs.size(), cascade.size()));
  for (size_t worker = 0; worker < cascade.size(); ++worker) costs[worker] += cascade[worker];
  return costs;
}

size_t AttentionPlan::workspace_bytes() const {
  if (const auto* cpu = std::get_if<CpuPlan>(&device_plan_)) return cpu->workspace_bytes;
  return cuda::workspace_bytes(std::get<cuda::GpuPlan>(device_plan_), passes_, shape_,
                               std::ssize(bands_));
}

size_t AttentionPlan::own_bytes() const {
  size_t total = bytes_of(problem_.q_lens, problem_.kv_lens, bands_, passes_.cascade_queries,
                          passes_.cascade_starts);
  const Mask& mask = problem_.mask;
  for (const PerSequence* field : {&mask.left, &mask.right, &mask.offset, &mask.prefix}) {
    if (const auto* values = std::get_if<std::vector<int64_t>>(field)) total += bytes_of(*values);
  }
  for (const Schedule* pass : {&passes_.cascade, &passes_.main}) {
    total += bytes_of(pass->items, pass->merges);
  }
  if (const auto* gpu = std::get_if<cuda::GpuPlan>(&device_plan_)) {
    for (const cuda::PassTasks* pass : {&gpu->cascade, &gpu->main}) {
      total += bytes_of(pass->tasks, pass->merges);
    }
  }
  return total;
}

}  // namespace splitcore
