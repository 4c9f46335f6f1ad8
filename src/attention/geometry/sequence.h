// A sequence and its rows, as one run of a plan sees them. The CPU and the GPU both use this code.
#pragma once

#include "attention/geometry/band.h"

namespace splitcore {

// The `cascade_start` of a sequence that is not in the cascade pass. See `Passes`.
inline constexpr int64_t kNotInCascade = -1;

// One query of the cascade pass, which gathers queries from many sequences.
struct CascadeQuery {
  int32_t sequence = 0;
  int32_t query = 0;
};

// One row of the output: one query of one query head.
struct QueryRow {
  int32_t sequence = 0;
  int32_t head = 0;
  int32_t query = 0;

  // Row `row` of a KV head, as `RowBlock` counts them. `cascade_queries` is null in the main pass.
  SPLITCORE_HOST_DEVICE static QueryRow of(int32_t sequence, int64_t kv_head, int64_t row,
                                           int64_t group, const CascadeQuery* cascade_queries) {
    const auto head = static_cast<int32_t>(kv_head * group + row % group);
    const auto query = static_cast<int32_t>(row / group);
    if (cascade_queries == nullptr) return {sequence, head, query};
    return {cascade_queries[query].sequence, head, cascade_queries[query].query};
  }
};

// Some queries of some query heads, in one sequence. Neither range is empty.
struct RowRectangle {
  int32_t sequence = 0;
  Range heads;
  Range queries;

  SPLITCORE_HOST_DEVICE static RowRectangle of(QueryRow row) {
    return {row.sequence, {row.head, row.head + 1}, {row.query, int64_t{row.query} + 1}};
  }
  SPLITCORE_HOST_DEVICE QueryRow first() const {
    return {sequence, static_cast<int32_t>(heads.begin), static_cast<int32_t>(queries.begin)};
  }
};

// A sequence's `q_start` and `kv_start`.
struct SequenceStarts {
  int64_t q = 0;
  int64_t kv = 0;
};

struct Sequence {
  Band band;
  // The slots of the sequence's first query and of its first own key, which follows any shared
  // prefix.
  int64_t q_start = 0;
  int64_t kv_start = 0;
  // The index of the sequence's first query among those of the cascade pass.
  int64_t cascade_start = kNotInCascade;

  SPLITCORE_HOST_DEVICE SequenceStarts starts() const { return {q_start, kv_start}; }
  SPLITCORE_HOST_DEVICE bool in_cascade() const { return cascade_start != kNotInCascade; }
  // The band in the main pass. It leaves out the shared prefix if the cascade pass has read that.
  SPLITCORE_HOST_DEVICE Band main_band(int64_t shared_keys) const {
    return band.from_key(in_cascade() ? shared_keys : 0);
  }

  // Where the cascade pass leaves a row's partial result, in a call with `heads` query heads.
  SPLITCORE_HOST_DEVICE int64_t cascade_row(QueryRow row, int64_t heads) const {
    return (cascade_start + row.query) * heads + row.head;
  }
};

// Finds a query's row and a key's column in a dense mask or a bias. In a padded batch without pages
// those are indexed by slot, so they include the left padding. Otherwise they are indexed by the
// position in the sequence. The columns of a shared prefix always come first.
struct DenseMaskIndex {
  bool by_slot = false;
  int32_t shared_keys = 0;

  SPLITCORE_HOST_DEVICE int64_t row(int64_t query, int64_t q_start) const {
    return query + (by_slot ? q_start : 0);
  }
  SPLITCORE_HOST_DEVICE int64_t column(int64_t key, int64_t kv_start) const {
    return key + (by_slot && key >= shared_keys ? kv_start : 0);
  }
};

}  // namespace splitcore
