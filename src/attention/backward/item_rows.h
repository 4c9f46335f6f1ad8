#pragma once

#include "attention/backward/score_tiles.h"

namespace splitcore {

// Cuts the rows of a backward item into the row blocks that `ScoreTiles` loads.
//
// With a block mask, it leaves out rows that keep none of the item's keys, and ends a row block
// where the kept blocks change. If the query heads of a group have blocks of their own, it takes
// one head after another.
class ItemRows {
 public:
  // Borrows both arguments.
  ItemRows(const BackwardContext& context, const BackwardItem& item);

  // The rectangle that holds all of the item's rows, of which there must be some.
  RowRectangle rectangle() const {
    return HeadRows{item_.range.sequence, heads_.begin, heads_.size(), item_.rows}.rectangle();
  }
  // After the last row block, these return one with no rows.
  HeadRows first() const;
  HeadRows after(const HeadRows& block) const;

 private:
  HeadRows all_rows_of(int64_t first_head) const;
  HeadRows first_block_of(HeadRows rows) const;
  HeadRows first_seeing_block_of(HeadRows rows) const;

  const BackwardContext& context_;
  const BackwardItem& item_;
  Range heads_;             // The query heads of the item's KV head.
  int64_t heads_together_;  // 1, or all of `heads_`.
};

}  // namespace splitcore
