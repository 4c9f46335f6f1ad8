#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "attention/plan/block_mask.h"
#include "attention/plan/machine_model.h"

namespace splitcore {

// The work of one pass, as the planner takes it. It borrows the bands and the block mask.
struct Workload {
  std::span<const Band> sequences;
  int64_t kv_heads = 1;
  int64_t group = 1;  // Query heads for each KV head.
  // If true, a sequence's rows and keys are cut at places that depend on that sequence alone.
  bool batch_invariant = false;
  const BlockMask* blocks = nullptr;
};

// Rows of one sequence that go through their keys together. The rows of a KV head are the queries
// of all of its query heads, so that K and V are read once for all of them.
//
// Row r of a KV head is query r / group of its query head r % group.
struct RowBlock {
  int32_t sequence = 0;
  int32_t first_head = 0;  // The first KV head.
  int32_t heads = 1;       // Several only in decode, or if each has a single panel.
  int32_t rows = 0;        // The rows of each KV head.
  int64_t first_row = 0;
  bool is_decode = false;
  // The block has the rows first_row, first_row + row_step, and so on. The step is 1, or else it is
  // `group`, and the block has a single query head: see `BlockMask::heads_together`.
  int32_t row_step = 1;

  int64_t row(int64_t index) const { return first_row + index * row_step; }
  int total_rows() const { return heads * rows; }
  // The queries that the block's rows belong to.
  Range queries(int64_t group) const { return {first_row / group, row(rows - 1) / group + 1}; }
  // The smallest rectangle of whole groups, or of one query head, that holds the block's rows.
  RowRectangle rectangle(int64_t group) const {
    const int64_t head = first_head * group + (row_step == 1 ? 0 : first_row % group);
    return {sequence, {head, head + heads * group / row_step}, queries(group)};
  }
  // How many of each KV head's rows belong to queries before this one.
  int rows_before_query(int64_t query, int64_t group) const {
    const int64_t end_row = std::min(query, queries(group).end) * group;
    return static_cast<int>(std::clamp<int64_t>(ceil_div(end_row - first_row, row_step), 0, rows));
  }
  // The block with only some of each KV head's rows.
  RowBlock part(Range some_rows) const {
    RowBlock result = *this;
    result.first_row = row(some_rows.begin);
    result.rows = static_cast<int32_t>(some_rows.size());
    return result;
  }
  bool operator==(const RowBlock&) const = default;
};

// Cuts a workload into row blocks that hold every row once, in the order of sequence, head and row.
// Throws if there would be more than kMaxRowBlocks.
std::vector<RowBlock> cut_row_blocks(const Workload& workload, const MachineModel& model);

}  // namespace splitcore
