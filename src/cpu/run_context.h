#pragma once

#include <span>

#include "cpu/tiling.h"
#include "geometry/attention_call.h"
#include "geometry/softmax_state.h"
#include "plan/passes.h"

namespace splitcore {

// Rows over only some of their keys.
struct PartialRows {
  SoftmaxState* states = nullptr;
  float* totals = nullptr;  // [rows][pitch]
  int pitch = 0;

  float* totals_of(int64_t row) const { return totals + row * pitch; }
  void put(int64_t row, SoftmaxState state, const float* row_totals) const {
    states[row] = state;
    std::copy_n(row_totals, pitch, totals_of(row));
  }
};

// What all the tasks of one pass share.
struct RunContext {
  const AttentionCall& call;
  const Tiling& tiling;
  const KernelTable& kernels;
  std::span<const Sequence> sequences;
  PartialRows parts;                       // Of split blocks.
  PartialRows pooled_rows;                 // [pooled query][head], over the shared prefix.
  std::span<const PooledQuery> pool = {};  // Empty in the main pass.

  // `index` counts through the block's heads, and within each through its rows.
  QueryRow row_of(const RowBlock& block, int index) const {
    return QueryRow::of(block.sequence, block.first_head + index / block.rows,
                        block.row(index % block.rows), call.group,
                        pool.empty() ? nullptr : pool.data());
  }

  KeySet keys_of(const Item& item) const {
    const Sequence& sequence = sequences[item.block.sequence];
    return Pass{!pool.empty(), call.shared_keys, call.group}.keys_of(item, sequence.band,
                                                                     sequence.pool_start);
  }
};

}  // namespace splitcore
