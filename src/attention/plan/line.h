#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "attention/geometry/moved_cuts.h"
#include "attention/plan/fixed_parts.h"
#include "attention/plan/row_blocks.h"

namespace splitcore {

// The point just before one of a block's steps. A block's end is step 0 of the next block.
struct Cut {
  int64_t block = 0;
  int64_t unit = 0;

  auto operator<=>(const Cut&) const = default;
};

// Row blocks and their steps, laid end to end with their costs: all that a partitioner sees. Each
// cost model derives from it. A step is a tile, unless the model says otherwise.
class Line {
 public:
  Cut end() const { return {std::ssize(blocks_), 0}; }
  int64_t total_cost() const { return starts_.back(); }
  int64_t cost_before(int64_t block) const { return starts_[block]; }

  const RowBlock& block(int64_t index) const { return blocks_[index]; }
  // Zero where no key is visible: such a block only writes its empty rows.
  int64_t unit_count(int64_t block) const { return charges_[block].units; }
  // What one part of the block pays when the block is split.
  int64_t merge_cost(int64_t block) const { return charges_[block].merge; }
  // What one more part adds to a split block: an item, and its merge.
  int64_t cut_cost(int64_t block) const { return charges_[block].item + charges_[block].merge; }

  virtual bool units_are_items() const { return false; }
  // Set if a worker that has the whole block runs its steps as one item, and merges them itself.
  virtual std::optional<FixedParts> own_parts(int64_t /*block*/) const { return std::nullopt; }
  virtual Range tiles_of(int64_t /*block*/, Range units) const { return units; }
  // What a run needs to move the block's cuts. A line that is never run need not give it.
  virtual PlannedBlock size_of(int64_t /*block*/) const { return {}; }
  // The cost of the block's steps before the cut.
  virtual int64_t cost_within_block(Cut cut) const = 0;

  // The cost of a share, with the items that it starts and the merges that it causes.
  int64_t share_cost(Cut from, Cut to) const;
  // The furthest end of a share that starts at `from` and costs at most `budget`.
  Cut reach(Cut from, int64_t budget) const;

 protected:
  struct Charges {
    int64_t units = 0;
    int64_t all_units = 0;
    int64_t item = 0;
    int64_t merge = 0;
  };

  // The blocks are in the order of sequence, head and row.
  explicit Line(std::vector<RowBlock> blocks);
  ~Line() = default;

  // The derived constructor calls this for each block in turn.
  void charge_next(const Charges& charges);

 private:
  // Where a share from `from` stands on the scale of `starts_`, less the merge that it owes.
  int64_t origin(Cut from) const;

  std::vector<RowBlock> blocks_;
  std::vector<Charges> charges_;
  std::vector<int64_t> starts_;  // [blocks + 1]: the cost of all earlier blocks, unsplit.
};

}  // namespace splitcore
