#pragma once

#include <cstdint>

#include "geometry/band.h"
#include "plan/row_blocks.h"

namespace splitcore {

// A sequence as one run sees it.
struct Sequence {
  Band band;
  // Where its first query and key lie on their token axes.
  int64_t q_start = 0;
  int64_t kv_start = 0;
};

// One row of the output.
struct QueryRow {
  int32_t sequence = 0;
  int32_t head = 0;
  int32_t query = 0;
};

// `index` counts through the block's heads, and within each through its rows.
inline QueryRow row_of_block(const RowBlock& block, int64_t group, int index) {
  const int64_t kv_head = block.first_head + index / block.rows;
  const int64_t row = block.first_row + index % block.rows;
  return {block.sequence, static_cast<int32_t>(kv_head * group + row % group),
          static_cast<int32_t>(row / group)};
}

}  // namespace splitcore
