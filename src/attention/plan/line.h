#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "attention/geometry/moved_cuts.h"
#include "attention/plan/fixed_parts.h"
#include "attention/plan/row_blocks.h"

namespace splitcore {

// The place just before one unit of a row block. A block's end is unit 0 of the next block.
struct Cut {
  int64_t block = 0;
  int64_t unit = 0;

  auto operator<=>(const Cut&) const = default;
};

// The work of a pass, laid end to end with its costs: the row blocks in order, and within each
// block its units. A unit is the smallest piece that a worker can be given, and is a tile unless
// the derived class says otherwise.
//
// A partitioner sees only this class. Each cost model derives from it.
class Line {
 public:
  Cut end() const { return {std::ssize(blocks_), 0}; }
  // The cost of the whole line, and of the blocks before `block`. Both assume no split block.
  int64_t total_cost() const { return starts_.back(); }
  int64_t cost_before(int64_t block) const { return starts_[block]; }

  const RowBlock& block(int64_t index) const { return blocks_[index]; }
  // The block's number of units. A block that sees no key has none: its item only finishes the
  // rows.
  int64_t unit_count(int64_t block) const { return charges_[block].units; }
  // The cost that each part of the block adds for merging, if the block is split.
  int64_t merge_cost(int64_t block) const { return charges_[block].merge; }
  // The cost of one more cut in a split block: a further item, and its merge.
  int64_t cut_cost(int64_t block) const { return charges_[block].item + charges_[block].merge; }

  // True if each unit must be computed by itself and then merged, as batch invariance needs.
  virtual bool units_are_items() const { return false; }
  // Returns the block's fixed parts if a worker that gets the whole block is to run them as one
  // item, and merge them itself. Otherwise returns nothing.
  virtual std::optional<FixedParts> own_parts(int64_t /*block*/) const { return std::nullopt; }
  // The tiles that these units of a block hold.
  virtual Range tiles_of(int64_t /*block*/, Range units) const { return units; }
  // The block's planned size, which a run needs to move its cuts. A line that is only priced, and
  // never run, need not give it.
  virtual PlannedBlock size_of(int64_t /*block*/) const { return {}; }
  // The cost of the units of `cut.block` that come before the cut.
  virtual int64_t cost_within_block(Cut cut) const = 0;

  // Calls visit(block, units) for each block that has a part between two cuts.
  template <class Visit>
  void for_each_block(Cut from, Cut to, const Visit& visit) const {
    for (Cut at = from; at < to; at = {at.block + 1, 0}) {
      visit(at.block, Range{at.unit, at.block == to.block ? to.unit : unit_count(at.block)});
    }
  }

  // The cost of the share between two cuts: its units, an item for each block that it touches, and
  // a merge for each block that it has only a part of.
  int64_t share_cost(Cut from, Cut to) const;
  // The furthest end of a share that starts at `from` and costs at most `budget`. The result is
  // `from` if nothing fits.
  Cut reach(Cut from, int64_t budget) const;

 protected:
  // The size and costs of one block.
  struct Charges {
    int64_t units = 0;      // The number of units.
    int64_t all_units = 0;  // The cost of all of them.
    int64_t item = 0;       // The cost of starting and ending each item of the block.
    int64_t merge = 0;      // The further cost of each item, if the block is split.
  };

  // The blocks are in the order of sequence, head and row.
  explicit Line(std::vector<RowBlock> blocks);
  ~Line() = default;

  // Sets the costs of the next block. The derived constructor calls this for each block in turn.
  void charge_next(const Charges& charges);

 private:
  // The number to subtract from `starts_[b]` to get the cost of the share from `from` to the start
  // of a later block b. It allows for the merge that a share pays if it starts inside a block.
  int64_t origin(Cut from) const;

  std::vector<RowBlock> blocks_;
  std::vector<Charges> charges_;
  std::vector<int64_t> starts_;  // [blocks + 1]: the cost of all earlier blocks, unsplit.
};

}  // namespace splitcore
