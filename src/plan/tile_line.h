#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "plan/row_blocks.h"

namespace splitcore {

// The point just before one of a block's steps. A block's end is step 0 of the next block.
struct Cut {
  int64_t block = 0;
  int64_t step = 0;

  auto operator<=>(const Cut&) const = default;
};

// Every visible tile, laid end to end with its cost in nanoseconds. Costs are in closed form, so
// time and memory go with the row blocks and not with the tiles. Dense masks are not seen here.
//
// The line is cut between steps. A step is a tile, except in a batch-invariant workload: there it
// is a fixed run of tiles, and always an item of its own.
class TileLine {
 public:
  TileLine(const Workload& workload, const MachineModel& model);

  Cut end() const { return {std::ssize(blocks_), 0}; }
  int64_t total_cost() const { return starts_.back(); }

  const RowBlock& block(int64_t index) const { return blocks_[index]; }
  // Zero where no key is visible: such a block only writes its empty rows.
  int64_t step_count(int64_t block) const { return costs_[block].steps; }
  bool steps_are_items() const { return workload_.batch_invariant; }
  Range tiles_of(int64_t block, Range steps) const;
  // What one part of the block pays when the block is split.
  int64_t merge_cost(int64_t block) const { return costs_[block].merge; }
  // The cost of the block's steps before the cut.
  int64_t cost_within_block(Cut cut) const;

  // The cost of a share, with the items that it starts and the merges that it causes.
  int64_t share_cost(Cut from, Cut to) const;
  // The furthest end of a share that starts at `from` and costs at most `budget`.
  Cut reach(Cut from, int64_t budget) const;

 private:
  struct BlockCosts {
    int64_t tiles;
    int64_t steps;
    int64_t first_step_tiles;
    int64_t step_overhead;
    int64_t all_steps;
    int64_t item;
    int64_t merge;
    double uniform_tile;  // The cost of each tile but the last where all are full, else 0.
  };

  int64_t first_step_tiles(const RowBlock& block, int64_t tiles) const;
  int64_t tiles_before(const BlockCosts& costs, int64_t step) const;
  BlockCosts costs_of(const RowBlock& block) const;
  Coverage coverage_of(const RowBlock& block) const;
  double cost_before_key(const RowBlock& block, const Coverage& coverage, int64_t key) const;
  // Where a share from `from` stands on the scale of `starts_`, less the merge that it owes.
  int64_t origin(Cut from) const;

  const Workload& workload_;
  const MachineModel& model_;
  std::vector<RowBlock> blocks_;
  std::vector<BlockCosts> costs_;
  std::vector<int64_t> starts_;  // [blocks + 1]: the cost of all earlier blocks, unsplit.
};

}  // namespace splitcore
