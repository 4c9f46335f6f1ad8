#pragma once

#include <cstdint>
#include <vector>

#include "attention/plan/line.h"

namespace splitcore {

// The line of a workload's visible tiles, with costs in nanoseconds from a `MachineModel`. Costs
// are computed in closed form, so planning takes time and memory in proportion to the row blocks
// and not to the tiles. They ignore the tree mask, `mask.keep` and the bias. A tile that a block
// mask hides stays in the line, and costs nothing.
//
// A unit is a tile, except in a batch-invariant workload. There it is a fixed part: a run of tiles
// that is computed by itself and then merged.
class TileLine final : public Line {
 public:
  // The line borrows `workload` and `model`.
  TileLine(const Workload& workload, const MachineModel& model);

  bool units_are_items() const override { return workload_.batch_invariant; }
  std::optional<FixedParts> own_parts(int64_t block) const override;
  Range tiles_of(int64_t block, Range units) const override;
  PlannedBlock size_of(int64_t block) const override;
  int64_t cost_within_block(Cut cut) const override;

 private:
  // The figures from which the cost of any of a block's units follows.
  struct UnitCosts {
    int64_t tiles;             // The block's visible tiles.
    int64_t keys;              // The keys in those tiles.
    int64_t first_unit_tiles;  // 1, unless the units are fixed parts.
    int64_t unit_overhead;     // The item and merge costs of each fixed part, if there are several.
    // The cost of each tile but the last, if the keys are one range that all rows see. Otherwise 0.
    double uniform_tile;
  };
  struct BlockCosts : Charges, UnitCosts {};

  int64_t first_unit_tiles(const RowBlock& block, int64_t tiles) const;
  int64_t tiles_before(const UnitCosts& costs, int64_t unit) const;
  BlockCosts costs_of(const RowBlock& block) const;
  Coverage coverage_of(const RowBlock& block) const;
  // The cost of taking the block through its visible keys before `key`, without item or merge
  // costs.
  double cost_before_key(const RowBlock& block, const Coverage& coverage, int64_t key) const;

  const Workload& workload_;
  const MachineModel& model_;
  std::vector<UnitCosts> costs_;
};

}  // namespace splitcore
