#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/geometry/band.h"
#include "attention/plan/machine_model.h"

namespace splitcore {

// The work of one pass, as the planner takes it. It borrows the sequences' bands.
struct Workload {
  std::span<const Band> sequences;
  int64_t kv_heads = 1;
  int64_t group = 1;  // Query heads for each KV head.
  // If true, a sequence's rows and keys are cut at places that depend on that sequence alone.
  bool batch_invariant = false;
};

// Rows of one sequence that go through their keys together. The rows of a KV head are the queries
// of all of its query heads, so that K and V are read once for all of them.
//
// Row r of a KV head is query r / group of its query head r % group.
struct RowBlock {
  int32_t sequence = 0;
  int32_t first_head = 0;  // The first KV head.
  int32_t heads = 1;       // Only a decode block can have several.
  int32_t rows = 0;        // The rows of each KV head.
  int64_t first_row = 0;
  bool is_decode = false;

  int total_rows() const { return heads * rows; }
  // The queries that the block's rows belong to.
  Range queries(int64_t group) const {
    return {first_row / group, (first_row + rows - 1) / group + 1};
  }
  bool operator==(const RowBlock&) const = default;
};

// Cuts a workload into row blocks that hold every row once, in the order of sequence, head and row.
// Throws if there would be more than kMaxRowBlocks.
std::vector<RowBlock> cut_row_blocks(const Workload& workload, const MachineModel& model);

}  // namespace splitcore
