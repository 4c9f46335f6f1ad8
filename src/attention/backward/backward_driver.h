#pragma once

#include "attention/backward/score_tiles.h"

namespace splitcore {

// Runs the items of a round, and so computes the gradients of q, k, v and `qk_extra`.
//
// An item's keys are packed once. Its rows then pass over them, one row block at a time. For each
// strip, each panel recomputes its weights and score gradients, and adds to its rows' sums. The
// panels' results are collected in two tiles, from which the keys' sums take all rows at once.
class BackwardDriver {
 public:
  BackwardDriver(Arena& arena, const BackwardContext& context);

  // `slots` is the workspace's memory for `BackwardItem::slot`. `next` is the item that this thread
  // will probably run next, or null.
  void run(const BackwardItem& item, const BackwardItem* next, float* slots, StopCheck& stop);

 private:
  void list_upcoming(const BackwardItem& item, const HeadRows& block, const HeadRows& next_block,
                     const BackwardItem* next);
  void add_strip(const StripKeys& strip, float* key_sums);
  void clear_tiles(Range keys, Range rows);
  void carry_sums(size_t pair, RowIndex at, const float* sums) const;
  void read_carried_sums(size_t pair, RowIndex at, float* sums) const;
  void write_row_sums(size_t pair, const Panel& panel, Range keys);

  const BackwardContext& context_;
  ScoreTiles tiles_;
  std::byte* weight_tile_;
  std::byte* gradient_tile_;
  float* own_key_sums_;
  float* carried_row_;
};

// Adds up a merge's slots for one strip of its keys, and writes those keys' gradients.
void merge_slots(const BackwardContext& context, const SlotMerge& merge, int64_t strip,
                 float* slots);

}  // namespace splitcore
