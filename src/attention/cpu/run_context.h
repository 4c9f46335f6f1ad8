#pragma once

#include <span>

#include "attention/call/attention_call.h"
#include "attention/cpu/merged_row.h"
#include "attention/cpu/tiling.h"
#include "attention/plan/passes.h"

namespace splitcore {

// Rows of the workspace that hold partial results: results over only some of a row's keys.
struct PartialRows {
  SoftmaxState* states = nullptr;
  float* means = nullptr;  // [rows][pitch]. A row whose state is empty may never have been written.
  int pitch = 0;

  RowResult at(int64_t row) const { return {states[row], means + row * pitch}; }
  void put(const RowKernels& kernels, int64_t row, const RowResult& result) const {
    states[row] = result.state;
    write_means(kernels, result, pitch, means + row * pitch);
  }
};

// The state that is common to all the tasks of one pass.
struct RunContext {
  const AttentionCall& call;
  const Tiling& tiling;
  const AttentionKernels& kernels;
  const RowKernels& row_kernels;
  std::span<const Sequence> sequences;
  PartialRows parts;         // The results of the items of split blocks.
  PartialRows cascade_rows;  // The results of the cascade pass, by `Sequence::cascade_row`.
  const CascadeQuery* cascade_queries = nullptr;  // Null in the main pass.

  bool is_cascade() const { return cascade_queries != nullptr; }

  // Returns row `index` of a block. The rows of its first KV head come first, then the next's.
  QueryRow row_of(const RowBlock& block, int index) const {
    return QueryRow::of(block.sequence, block.first_head + index / block.rows,
                        block.first_row + index % block.rows, call.group, cascade_queries);
  }

  // The row's index in q and in the output.
  RowIndex index_of(QueryRow row) const {
    return {row.sequence, row.head, sequences[row.sequence].q_start + row.query};
  }

  // The keys that a block takes in this pass, with this run's lengths.
  KeySet keys_of(const RowBlock& block) const {
    const Pass pass{is_cascade(), call.shared_keys, call.group};
    return pass.keys_of(block, sequences[block.sequence]);
  }
};

}  // namespace splitcore
