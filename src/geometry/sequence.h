#pragma once

#include "geometry/band.h"

namespace splitcore {

// A `pool_start` for a sequence that goes through the shared prefix by itself.
inline constexpr int64_t kNotPooled = -1;

// A sequence as one run sees it.
struct Sequence {
  Band band;
  // Where its first query and its first own key lie on their token axes.
  int64_t q_start = 0;
  int64_t kv_start = 0;
  int64_t pool_start = kNotPooled;

  SPLITCORE_HOST_DEVICE bool is_pooled() const { return pool_start != kNotPooled; }
};

struct PooledQuery {
  int32_t sequence = 0;
  int32_t query = 0;
};

// One row of the output.
struct QueryRow {
  int32_t sequence = 0;
  int32_t head = 0;
  int32_t query = 0;

  // A row of a KV head, as `RowBlock` counts them. `pool` is null outside the pooled pass.
  SPLITCORE_HOST_DEVICE static QueryRow of(int32_t sequence, int64_t kv_head, int64_t row,
                                           int64_t group, const PooledQuery* pool) {
    const auto head = static_cast<int32_t>(kv_head * group + row % group);
    const auto query = static_cast<int32_t>(row / group);
    if (pool == nullptr) return {sequence, head, query};
    return {pool[query].sequence, head, pool[query].query};
  }
};

}  // namespace splitcore
