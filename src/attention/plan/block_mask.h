#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/call/attention_call.h"
#include "attention/geometry/block_grid.h"
#include "splitcore/plan.h"

namespace splitcore {

// A copy of `Mask::blocks`, with one bit for each block. A plan or a backward pass owns one, and
// both its planner and its kernels read it.
class BlockMask {
 public:
  // The call or the problem must have been checked, and its mask must have blocks.
  explicit BlockMask(const AttentionCall& call);
  explicit BlockMask(const Problem& problem);

  // The mask as it was given.
  const Dims& shape() const { return shape_; }
  BlockSize size() const { return size_; }

  std::span<const uint64_t> words() const { return words_; }
  // The bits, as this call indexes them.
  BlockGrid grid_for(const AttentionCall& call) const;

  // The bits and the starts that the planner assumes. A `Problem` does not say where its sequences
  // start, so its costs are those of sequences without left padding. A run is right either way.
  const BlockGrid& planned_grid() const { return grid_; }
  SequenceStarts planned_starts(int64_t sequence) const {
    return starts_.empty() ? SequenceStarts{} : starts_[sequence];
  }
  KeptKeys kept_for(const RowRectangle& rows) const {
    return grid_.kept_for(rows, planned_starts(rows.sequence));
  }

  // The fraction of the blocks that are kept.
  double density() const { return density_; }
  bool varies_by_head() const { return head_axis_size_ > 1; }
  // How many of a group's query heads should share a row block, in a sequence of this many queries.
  // It is 1 if each head has its own blocks, and enough rows in a block to fill a panel. Otherwise
  // the whole group goes through its keys together, and each row's scores are masked.
  int64_t heads_together(int64_t group, int64_t queries) const;

  // `grid_` points into `words_`.
  BlockMask(const BlockMask&) = delete;
  BlockMask& operator=(const BlockMask&) = delete;

 private:
  // How far along the query axis and the key axis a run can read. Later blocks are not copied.
  struct Reach {
    int64_t queries;
    int64_t keys;
  };

  static Reach reach_of(const AttentionCall& call);
  BlockMask(const Mask& mask, int64_t q_heads, DenseMaskIndex index, Reach reach);

  Dims shape_;
  BlockSize size_;
  int64_t head_axis_size_ = 1;
  std::vector<uint64_t> words_;
  BlockGrid grid_;
  std::vector<SequenceStarts> starts_;  // Empty if all are 0.
  double density_ = 0;
};

}  // namespace splitcore
