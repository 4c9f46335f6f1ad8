#include "inspect/machine_plan.h"

#include <utility>

#include "ascend/line.h"
#include "attention/cuda/gpu_model.h"
#include "attention/plan/tile_line.h"
#include "core/check.h"
#include "core/stated_limits.h"
#include "inspect/plan_json.h"
#include "split/checks.h"

namespace splitcore::inspect {
namespace {

// Keeps the JSON under about 30 MB.
constexpr int64_t kMaxShownItems = int64_t{1} << 18;

void check_can_show(int64_t items) {
  if (items > kMaxShownItems) {
    fail("this plan has ", items, " items or more; expected at most ", kMaxShownItems, " to show");
  }
}

// Schedules a workload with our own tiles, the model's costs and any partitioner.
Schedule schedule_tiles(const Workload& workload, MachineModel model, Partitioner partitioner) {
  // These two partitioners never split a row block, so each block is limited to one KV head.
  if (partitioner == Partitioner::kWholeHeads || partitioner == Partitioner::kFolded) {
    model.block_heads = 1;
  }
  const TileLine line(workload, model);
  check_can_show(line.end().block);
  const int workers = workers_worth_waking(static_cast<double>(line.total_cost()), model);
  return schedule_line(line, partitioner, workers, model);
}

std::string describe_on_cpu(const AttentionPlan& plan, int cores, Partitioner partitioner) {
  const MachineModel model = Tiling(active_set(), plan.shape()).machine_model(cores);
  const Passes passes = plan_passes(plan.workload(), plan.problem().shared_prefix_len, model,
                                    [partitioner](const Workload& pass, const MachineModel& cpu) {
                                      return schedule_tiles(pass, cpu, partitioner);
                                    });
  check_can_show(std::ssize(passes.main.items));
  return shares_json(plan, {passes, model});
}

// Each core stands for one multiprocessor, with one worker on it.
std::string describe_on_h100(const AttentionPlan& plan, int cores, Partitioner partitioner) {
  const MachineModel model = gpu_model(plan.shape(), cores, /*workers_each=*/1);
  Passes passes;
  passes.main = schedule_tiles(plan.workload(), model, partitioner);
  check_can_show(std::ssize(passes.main.items));
  return shares_json(plan, {passes, model});
}

// Removes the items without rows. AscendLine has an empty block for each KV head that has no rows,
// and such a block can become an item.
void drop_empty_items(Schedule& schedule) {
  std::vector<Item> kept;
  for (Range& items : schedule.worker_items) {
    const int64_t first = std::ssize(kept);
    for (int64_t index = items.begin; index < items.end; ++index) {
      if (schedule.items[index].block.rows > 0) kept.push_back(schedule.items[index]);
    }
    items = {first, std::ssize(kept)};
  }
  schedule.items = std::move(kept);
}

std::string describe_on_ascend(const AttentionPlan& plan, const Machine& machine,
                               Partitioner partitioner) {
  const Problem& problem = plan.problem();
  if (plan.blocks() != nullptr) {
    fail("mask.blocks is given; expected none, as Ascend's planner has no such mask");
  }
  for (int64_t sequence = 0; sequence < std::ssize(problem.q_lens); ++sequence) {
    if (const int64_t prefix = value_for(problem.mask.prefix, sequence); prefix != 0) {
      fail("mask.prefix is ", prefix, "; expected 0, as Ascend's planner has no such mask");
    }
  }
  const ascend::AscendLine line(problem, machine.ascend_tiles);
  check_can_show(line.end().block);
  MachineModel model;
  model.prefill.keys = static_cast<int>(machine.ascend_tiles.keys);
  Passes passes;
  passes.main = schedule_line(line, partitioner, static_cast<int>(machine.cores), model);
  drop_empty_items(passes.main);
  check_can_show(std::ssize(passes.main.items));
  const auto keys_of = [&line](const Item& item) { return line.keys_of(item.block, item.tiles); };
  return shares_json(plan, {passes, model, keys_of});
}

}  // namespace

std::string describe_on_machine(const AttentionPlan& plan, const Machine& machine,
                                Partitioner partitioner) {
  check_between("cores", machine.cores, 1, kMaxWorkers);
  const auto cores = static_cast<int>(machine.cores);
  if (machine.kind == MachineKind::kCpu) return describe_on_cpu(plan, cores, partitioner);
  if (plan.problem().batch_invariant) {
    fail("batch_invariant is set; expected it only in plans for the CPU");
  }
  return machine.kind == MachineKind::kH100 ? describe_on_h100(plan, cores, partitioner)
                                            : describe_on_ascend(plan, machine, partitioner);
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

}  // namespace splitcore::inspect
