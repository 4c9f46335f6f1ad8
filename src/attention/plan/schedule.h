#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "attention/geometry/moved_cuts.h"
#include "attention/plan/line.h"

namespace splitcore {

// The piece of work that a thread takes at once: one row block over a run of its visible tiles.
struct Item {
  static constexpr int64_t kWholeBlock = -1;

  RowBlock block;
  Range tiles;
  PlannedBlock planned;
  // If the block is split between items: the row of the workspace from which this item stores its
  // partial result. Otherwise kWholeBlock, and the item writes the output itself.
  int64_t first_partial_row = kWholeBlock;
  // Set if the item is a whole batch-invariant block of several parts, which it merges itself.
  std::optional<FixedParts> parts = {};
};

// A row block that is split between items. Their partial results lie one after another in the
// workspace, in key order.
struct Merge {
  RowBlock block;
  int64_t first_partial_row = 0;
  int parts = 0;
  int64_t first_part = 0;  // How many parts the schedule's earlier merges have.
};

// The work of one pass: the workers' items, and the merges that join the parts of split blocks.
struct Schedule {
  std::vector<Item> items;
  std::vector<Range> worker_items;    // For each worker, its range of `items`.
  std::vector<int64_t> worker_costs;  // For each worker, the modelled cost of its items.
  CutRule cut_rule = CutRule::kProportional;

  std::vector<Merge> merges;
  int64_t partial_rows = 0;  // The workspace rows of all partial results.

  // The parts of all merges.
  int64_t parts() const {
    return merges.empty() ? 0 : merges.back().first_part + merges.back().parts;
  }
};

// Builds a schedule from the pieces of a line that each worker takes. The pieces of a split block
// must be added in key order, with no other split block's between them.
class ScheduleBuilder {
 public:
  explicit ScheduleBuilder(const Line& line);

  void add_worker();
  // Gives the line between two cuts to the last worker, as one item for each row block in it.
  void add_work(Cut from, Cut to);
  Schedule finish() &&;

 private:
  void add_item(int64_t block, Range units);

  const Line& line_;
  Schedule schedule_;
};

// The schedule in which worker i takes the line from cut i to cut i + 1.
// With `spare_rows`, each share is cut further by `subdivide_share`.
Schedule schedule_cuts(const Line& line, const std::vector<Cut>& cuts, int spare_rows = 0);

// The library's own schedule of a line: the cuts of `partition`, then those of `subdivide_share`.
Schedule schedule_evenly(const Line& line, int workers, const MachineModel& model);

// How many of the model's workers to use for this much work, so that each has at least
// `min_share_ns` of it. The result is at least 1.
int workers_worth_waking(double work_ns, const MachineModel& model);

// The library's own schedule of a workload, on as many workers as are worth waking.
Schedule make_schedule(const Workload& workload, const MachineModel& model);

}  // namespace splitcore
