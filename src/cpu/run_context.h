#pragma once

#include <span>

#include "cpu/merged_row.h"
#include "cpu/tiling.h"
#include "geometry/attention_call.h"
#include "plan/passes.h"

namespace splitcore {

// Results of rows over only some of their keys.
struct PartialRows {
  SoftmaxState* states = nullptr;
  float* means = nullptr;  // [rows][pitch]. Those of an empty row may never have been written.
  int pitch = 0;

  RowResult at(int64_t row) const { return {states[row], means + row * pitch}; }
  void put(const RowKernels& kernels, int64_t row, const RowResult& result) const {
    states[row] = result.state;
    write_means(kernels, result, pitch, means + row * pitch);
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
