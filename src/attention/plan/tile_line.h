#pragma once

#include <cstdint>
#include <vector>

#include "attention/plan/line.h"

namespace splitcore {

// Every visible tile, laid end to end with its cost in nanoseconds. Costs are in closed form, so
// time and memory go with the row blocks and not with the tiles. Dense masks are not seen here.
//
// The line is cut between steps. A step is a tile, except in a batch-invariant workload: there it
// is a fixed run of tiles, which is computed by itself and then merged.
class TileLine final : public Line {
 public:
  TileLine(const Workload& workload, const MachineModel& model);

  bool units_are_items() const override { return workload_.batch_invariant; }
  std::optional<FixedParts> own_parts(int64_t block) const override;
  Range tiles_of(int64_t block, Range units) const override;
  PlannedBlock size_of(int64_t block) const override;
  int64_t cost_within_block(Cut cut) const override;

 private:
  struct UnitCosts {
    int64_t tiles;
    int64_t keys;
    int64_t first_unit_tiles;
    int64_t unit_overhead;
    double uniform_tile;  // The cost of each tile but the last where all are full, else 0.
  };
  struct BlockCosts : Charges, UnitCosts {};

  int64_t first_unit_tiles(const RowBlock& block, int64_t tiles) const;
  int64_t tiles_before(const UnitCosts& costs, int64_t unit) const;
  BlockCosts costs_of(const RowBlock& block) const;
  Coverage coverage_of(const RowBlock& block) const;
  double cost_before_key(const RowBlock& block, const Coverage& coverage, int64_t key) const;

  const Workload& workload_;
  const MachineModel& model_;
  std::vector<UnitCosts> costs_;
};

}  // namespace splitcore
