#include "plan/schedule.h"

#include <algorithm>

#include "plan/tile_line.h"

namespace splitcore {
namespace {

void add_item(const RowBlock& block, Range tiles, bool split, Schedule& schedule) {
  if (block.rows == 0) return;
  schedule.items.push_back({block, tiles, split ? schedule.partial_rows : Item::kWholeBlock});
  if (!split) return;
  if (tiles.begin == 0) schedule.merges.push_back({block, schedule.partial_rows, 0});
  ++schedule.merges.back().parts;
  schedule.partial_rows += block.total_rows();
}

// Gives the steps between two cuts to the last worker.
void add_run(const Line& line, Cut from, Cut to, Schedule& schedule) {
  for (Cut at = from; at < to; at = {at.block + 1, 0}) {
    const Range all{0, line.step_count(at.block)};
    const int64_t end = at.block == to.block ? to.step : all.end;
    if (const auto parts = line.own_parts(at.block); parts && Range{at.step, end} == all) {
      schedule.items.push_back(
          {.block = line.block(at.block), .tiles = line.tiles_of(at.block, all), .parts = parts});
      continue;
    }
    do {
      const Range steps{at.step, line.steps_are_items() ? std::min(at.step + 1, end) : end};
      add_item(line.block(at.block), line.tiles_of(at.block, steps), steps != all, schedule);
      at.step = steps.end;
    } while (at.step < end);
  }
  schedule.worker_items.back().end = std::ssize(schedule.items);
  schedule.worker_costs.back() += line.share_cost(from, to);
}

void add_worker(Schedule& schedule) {
  schedule.worker_items.push_back({std::ssize(schedule.items), std::ssize(schedule.items)});
  schedule.worker_costs.push_back(0);
}

}  // namespace

int workers_worth_waking(double work_ns, const MachineModel& model) {
  return static_cast<int>(std::clamp<double>(work_ns / model.min_share_ns, 1, model.workers));
}

// A row's merge costs in proportion to its parts, so mergers take equal runs of the partial rows.
void share_merges(const MachineModel& model, Schedule& schedule) {
  const int64_t total = schedule.partial_rows;
  const int mergers = workers_worth_waking(static_cast<double>(total) * model.merge_row_ns, model);
  int64_t merge = 0;
  int64_t row = 0;
  for (int merger = 0; merger < mergers; ++merger) {
    const int64_t share_end = even_piece(total, mergers, merger).end;
    const int64_t first_slice = std::ssize(schedule.slices);
    while (merge < std::ssize(schedule.merges)) {
      const auto& [block, first_partial_row, parts] = schedule.merges[merge];
      const int64_t end_row =
          std::min<int64_t>((share_end - first_partial_row) / parts, block.total_rows());
      if (end_row <= row) break;
      schedule.slices.push_back({merge, {row, end_row}});
      row = end_row % block.total_rows();
      if (row == 0) ++merge;
    }
    const Range slices{first_slice, std::ssize(schedule.slices)};
    if (!slices.empty()) schedule.merger_slices.push_back(slices);
  }
}

Schedule schedule_cuts(const Line& line, const std::vector<Cut>& cuts, const MachineModel& model) {
  Schedule schedule;
  schedule.items.reserve(line.end().block + cuts.size());
  schedule.worker_items.reserve(cuts.size());
  schedule.worker_costs.reserve(cuts.size());
  for (size_t share = 1; share < cuts.size(); ++share) {
    add_worker(schedule);
    add_run(line, cuts[share - 1], cuts[share], schedule);
  }
  share_merges(model, schedule);
  return schedule;
}

Schedule schedule_blocks(const Line& line, const std::vector<std::vector<int64_t>>& worker_blocks,
                         const MachineModel& model) {
  Schedule schedule;
  for (const std::vector<int64_t>& blocks : worker_blocks) {
    add_worker(schedule);
    for (const int64_t block : blocks) add_run(line, {block, 0}, {block + 1, 0}, schedule);
  }
  share_merges(model, schedule);
  return schedule;
}

Schedule make_schedule(const Workload& workload, const MachineModel& model) {
  const TileLine line(workload, model);
  const int workers = workers_worth_waking(static_cast<double>(line.total_cost()), model);
  return schedule_cuts(line, partition(line, workers), model);
}

}  // namespace splitcore
