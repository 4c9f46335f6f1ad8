#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "plan/partition.h"

namespace splitcore {

// A run of one row block's visible tiles.
struct Item {
  static constexpr int64_t kWholeBlock = -1;

  RowBlock block;
  Range tiles;
  // For a part of a split block: the workspace row from which it leaves its partial result.
  int64_t first_partial_row = kWholeBlock;
  // Where a plan for another machine's tiles cut the keys. `tiles` then counts from their start.
  std::optional<Range> keys = {};
  // For a whole batch-invariant block of several parts: the parts that its worker computes and
  // merges.
  std::optional<FixedParts> parts = {};
};

// A split block. Its parts lie one after another in the workspace, in key order.
struct Merge {
  RowBlock block;
  int64_t first_partial_row = 0;
  int parts = 0;
};

struct MergeSlice {
  int64_t merge = 0;
  Range rows;
};

// Who does what: first every worker's items, then every merger's slices.
struct Schedule {
  std::vector<Item> items;
  std::vector<Range> worker_items;
  std::vector<int64_t> worker_costs;

  std::vector<Merge> merges;
  std::vector<MergeSlice> slices;
  std::vector<Range> merger_slices;
  int64_t partial_rows = 0;
};

// The schedule for given cuts, from any partitioner.
Schedule schedule_cuts(const Line& line, const std::vector<Cut>& cuts, const MachineModel& model);

// The schedule in which each worker takes these whole blocks.
Schedule schedule_blocks(const Line& line, const std::vector<std::vector<int64_t>>& worker_blocks,
                         const MachineModel& model);

// Fills in the slices of a schedule that has its merges.
void share_merges(const MachineModel& model, Schedule& schedule);

int workers_worth_waking(double work_ns, const MachineModel& model);

// The best schedule, on as many of the model's workers as the work can keep busy.
Schedule make_schedule(const Workload& workload, const MachineModel& model);

}  // namespace splitcore
