#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "attention/geometry/band.h"
#include "attention/plan/machine_model.h"

namespace splitcore {

struct Workload {
  std::span<const Band> sequences;
  int64_t kv_heads = 1;
  int64_t group = 1;  // Query heads for each KV head.
  // Rows and keys are then cut at places that depend on their own sequence alone.
  bool batch_invariant = false;
};

// Rows that go through their keys together. The query heads of a KV head are folded into its
// rows, so K and V are read once: row r is query r / group of that head's query head r % group.
struct RowBlock {
  int32_t sequence = 0;
  int32_t first_head = 0;  // KV heads. Only narrow blocks have several.
  int32_t heads = 1;
  int32_t rows = 0;  // For each head.
  int64_t first_row = 0;
  bool is_decode = false;

  int total_rows() const { return heads * rows; }
  Range queries(int64_t group) const {
    return {first_row / group, (first_row + rows - 1) / group + 1};
  }
  bool operator==(const RowBlock&) const = default;
};

// Covers every row once, in the order of sequence, head and row.
std::vector<RowBlock> cut_row_blocks(const Workload& workload, const MachineModel& model);

}  // namespace splitcore
