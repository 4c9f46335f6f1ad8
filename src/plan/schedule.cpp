#include "plan/schedule.h"

#include <algorithm>

namespace splitcore {
namespace {

int workers_worth_waking(double work_ns, const MachineModel& model) {
  return static_cast<int>(std::clamp<double>(work_ns / model.min_share_ns, 1, model.workers));
}

void add_item(const RowBlock& block, Range tiles, bool split, Schedule& schedule) {
  schedule.items.push_back({block, tiles, split ? schedule.partial_rows : Item::kWholeBlock});
  if (!split) return;
  if (tiles.begin == 0) schedule.merges.push_back({block, schedule.partial_rows, 0});
  ++schedule.merges.back().parts;
  schedule.partial_rows += block.total_rows();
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

}  // namespace

Schedule schedule_cuts(const TileLine& line, const std::vector<Cut>& cuts,
                       const MachineModel& model) {
  Schedule schedule;
  schedule.items.reserve(line.end().block + cuts.size());
  schedule.worker_items.reserve(cuts.size());
  schedule.worker_costs.reserve(cuts.size());
  for (size_t share = 1; share < cuts.size(); ++share) {
    const Cut to = cuts[share];
    const int64_t first_item = std::ssize(schedule.items);
    for (Cut at = cuts[share - 1]; at < to; at = {at.block + 1, 0}) {
      const Range all{0, line.step_count(at.block)};
      const int64_t end = at.block == to.block ? to.step : all.end;
      do {
        const Range steps{at.step, line.steps_are_items() ? std::min(at.step + 1, end) : end};
        add_item(line.block(at.block), line.tiles_of(at.block, steps), steps != all, schedule);
        at.step = steps.end;
      } while (at.step < end);
    }
    schedule.worker_items.push_back({first_item, std::ssize(schedule.items)});
    schedule.worker_costs.push_back(line.share_cost(cuts[share - 1], to));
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
