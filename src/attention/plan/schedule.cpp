#include "attention/plan/schedule.h"

#include <algorithm>
#include <utility>

#include "attention/plan/partition.h"
#include "attention/plan/subdivide.h"
#include "attention/plan/tile_line.h"

namespace splitcore {

ScheduleBuilder::ScheduleBuilder(const Line& line) : line_(line) {
  schedule_.items.reserve(line.end().block);
  if (line.units_are_items()) schedule_.cut_rule = CutRule::kFixed;
}

void ScheduleBuilder::add_worker() {
  schedule_.worker_items.push_back({std::ssize(schedule_.items), std::ssize(schedule_.items)});
  schedule_.worker_costs.push_back(0);
}

void ScheduleBuilder::add_work(Cut from, Cut to) {
  line_.for_each_block(from, to, [&](int64_t block, Range units) {
    const Range all{0, line_.unit_count(block)};
    const std::optional<FixedParts> parts = line_.own_parts(block);
    if (units == all && parts) {
      add_item(block, all);
      schedule_.items.back().parts = parts;
    } else if (line_.units_are_items() && units.size() > 1) {
      for (int64_t unit = units.begin; unit < units.end; ++unit) {
        add_item(block, {unit, unit + 1});
      }
    } else {
      add_item(block, units);
    }
  });
  schedule_.worker_items.back().end = std::ssize(schedule_.items);
  schedule_.worker_costs.back() += line_.share_cost(from, to);
}

void ScheduleBuilder::add_item(int64_t block, Range units) {
  const Range all{0, line_.unit_count(block)};
  Item& item = schedule_.items.emplace_back(
      Item{line_.block(block), line_.tiles_of(block, units), line_.size_of(block)});
  if (units == all) return;
  item.first_partial_row = schedule_.partial_rows;
  if (units.begin == 0) {
    schedule_.merges.push_back({item.block, item.first_partial_row, 0, schedule_.parts()});
  }
  ++schedule_.merges.back().parts;
  schedule_.partial_rows += item.block.total_rows();
}

Schedule ScheduleBuilder::finish() && { return std::move(schedule_); }

Schedule schedule_cuts(const Line& line, const std::vector<Cut>& cuts, int spare_rows) {
  ScheduleBuilder builder(line);
  for (size_t share = 1; share < cuts.size(); ++share) {
    builder.add_worker();
    Cut from = cuts[share - 1];
    for (const Cut cut : subdivide_share(line, from, cuts[share], spare_rows)) {
      builder.add_work(std::exchange(from, cut), cut);
    }
    builder.add_work(from, cuts[share]);
  }
  return std::move(builder).finish();
}

Schedule schedule_evenly(const Line& line, int workers, const MachineModel& model) {
  const std::vector<Cut> cuts = partition(line, workers);
  // A single worker has nobody to take over its items.
  return schedule_cuts(line, cuts, cuts.size() > 2 ? model.spare_partial_rows : 0);
}

int workers_worth_waking(double work_ns, const MachineModel& model) {
  return static_cast<int>(std::clamp<double>(work_ns / model.min_share_ns, 1, model.workers));
}

Schedule make_schedule(const Workload& workload, const MachineModel& model) {
  const TileLine line(workload, model);
  const int workers = workers_worth_waking(static_cast<double>(line.total_cost()), model);
  return schedule_evenly(line, workers, model);
}

}  // namespace splitcore
