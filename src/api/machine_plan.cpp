#include "splitcore/detail/machine_plan.h"

#include <utility>

#include "api/check_split.h"
#include "api/plan_state.h"
#include "core/check.h"
#include "core/stated_limits.h"
#include "plan/ascend_line.h"
#include "plan/gpu_model.h"
#include "plan/partitioners.h"
#include "plan/recut.h"
#include "plan/tile_line.h"

namespace splitcore::detail {
namespace {

// Keeps the JSON under about 30 MB.
constexpr int64_t kMaxShownItems = int64_t{1} << 18;

void check_can_show(int64_t items) {
  if (items > kMaxShownItems) {
    fail("this plan has ", items, " items or more; expected at most ", kMaxShownItems, " to show");
  }
}

Schedule schedule_tiles(const Workload& workload, MachineModel model, Partitioner partitioner) {
  // These two can only hand out whole blocks, so they get a block for each head.
  if (partitioner == Partitioner::kWholeHeads || partitioner == Partitioner::kFolded) {
    model.block_heads = 1;
  }
  const TileLine line(workload, model);
  check_can_show(line.end().block);
  const int workers = workers_worth_waking(static_cast<double>(line.total_cost()), model);
  return schedule_line(line, partitioner, workers, model);
}

Schedule schedule_for_h100(const Workload& workload, const MachineModel& model,
                           Partitioner partitioner) {
  Schedule schedule = schedule_tiles(workload, model, partitioner);
  for (Item& item : schedule.items) {
    item.keys = Pass{.group = workload.group}
                    .keys_of(item, workload.sequences[item.block.sequence], kNotPooled)
                    .span(item.tiles, model.tiles(item.block.narrow).keys);
  }
  return schedule;
}

Schedule schedule_for_ascend(const Problem& problem, const Machine& machine,
                             Partitioner partitioner) {
  for (int64_t sequence = 0; sequence < std::ssize(problem.q_lens); ++sequence) {
    if (const int64_t prefix = value_for(problem.mask.prefix, sequence); prefix != 0) {
      fail("mask.prefix is ", prefix, "; expected 0, as Ascend's planner has no such mask");
    }
  }
  const AscendLine line(problem, machine.ascend_tiles);
  check_can_show(line.end().block);
  Schedule schedule = schedule_line(line, partitioner, static_cast<int>(machine.cores), {});
  for (Item& item : schedule.items) item.keys = line.keys_of(item.block, item.tiles);
  return schedule;
}

}  // namespace

MachinePlan::MachinePlan(const Plan& plan, const Machine& machine, Partitioner partitioner)
    : machine_(machine), cpu_state_(plan.state_) {
  if (plan.state_->gpu_tasks) fail("the plan is for a GPU; expected one for the CPU");
  check_between("cores", machine.cores, 1, kMaxWorkers);
  const auto cores = static_cast<int>(machine.cores);
  PlanState state{{plan.state_->tiling}, plan.state_->problem};
  MachineModel& model = state.tiling.model;
  model.workers = cores;
  const Problem& problem = state.problem;
  const std::vector<Band> bands = bands_of(problem);
  const Workload workload{bands, problem.kv_heads, state.tiling.shape.group,
                          problem.batch_invariant};
  if (machine.kind == MachineKind::kCpu) {
    state.passes = plan_passes(workload, problem.shared_prefix_len, model,
                               [partitioner](const Workload& pass, const MachineModel& cpu) {
                                 return schedule_tiles(pass, cpu, partitioner);
                               });
  } else if (problem.batch_invariant) {
    fail("batch_invariant is set; expected it only in plans for the CPU");
  } else if (machine.kind == MachineKind::kH100) {
    model = gpu_model(state.tiling.shape, cores, /*workers_each=*/1);
    state.passes.main = schedule_for_h100(workload, model, partitioner);
  } else {
    state.passes.main = schedule_for_ascend(problem, machine, partitioner);
    model.wide.keys = static_cast<int>(machine.ascend_tiles.keys);
  }
  check_can_show(std::ssize(state.passes.main.items));
  state_ = std::make_shared<const PlanState>(std::move(state));
}

std::string MachinePlan::to_json() const { return state_->shares_json(); }

Plan MachinePlan::on_cpu() const {
  if (machine_.kind == MachineKind::kCpu) return Plan(state_);
  PlanState state{{cpu_state_->tiling}, state_->problem};
  state.tiling.model.workers = static_cast<int>(machine_.cores);
  const std::vector<Band> bands = bands_of(state.problem);
  const bool head_major = machine_.kind == MachineKind::kAscend && machine_.ascend_tiles.head_major;
  state.passes.main =
      recut(state_->passes.main, {bands, state.problem.kv_heads, state.tiling.shape.group},
            head_major, state.tiling.model);
  return Plan(std::make_shared<const PlanState>(std::move(state)));
}

SplitGrid split_grid(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts,
                     int64_t workers) {
  check_between("cores", workers, 1, kMaxWorkers);
  if (element_bytes < 1) fail("element_bytes is ", element_bytes, "; expected 1 or more");
  SplitSchedule schedule = schedule_split(
      check_split_problem(std::move(shape), element_bytes, std::move(cuts)), workers);
  std::vector<int64_t> row_cuts{0};
  for (int64_t band = 0; band < schedule.row_bands; ++band) {
    row_cuts.push_back(even_piece(schedule.rows, schedule.row_bands, band).end);
  }
  return {name_of(schedule.strategy), std::move(row_cuts), std::move(schedule.column_cuts)};
}

}  // namespace splitcore::detail
