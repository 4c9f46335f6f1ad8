// Counts the pairs of a query and a key that a call's mask leaves visible in each block.
#pragma once

#include <span>

#include "attention/select/select_call.h"
#include "runtime/arena.h"

namespace splitcore {

// What a mask leaves visible: the number of pairs in each block, and the tokens that are in any
// pair. `PairCounter` fills it. Unless the mask differs between heads, all heads share one entry.
class VisiblePairs {
 public:
  VisiblePairs(Arena& arena, const SelectCall& call);

  // The number of query heads that have entries of their own: 1, or all of them.
  int64_t heads() const { return heads_; }
  // Marks every key as unseen. Call it before counting.
  void clear();

  // The natural log of the visible pairs in each block of a row. It is minus infinity for none.
  float* log_pairs(int64_t sequence, int64_t head, int64_t row) const {
    return log_pairs_ + (plane(sequence, head) * call_.rows.count() + row) * call_.columns.count();
  }
  // A byte for each query, which is 1 if the query sees any key, and otherwise 0.
  uint8_t* seeing_queries(int64_t sequence, int64_t head) const {
    return seeing_queries_ + plane(sequence, head) * call_.rows.tokens;
  }
  // A byte for each key, which is 1 if any query of the KV head's group sees it, and otherwise 0.
  uint8_t* seen_keys(int64_t sequence, int64_t kv_head) const {
    return seen_keys_ + (sequence * kv_heads_ + kv_head % kv_heads_) * call_.columns.tokens;
  }

 private:
  int64_t plane(int64_t sequence, int64_t head) const { return sequence * heads_ + head % heads_; }

  const SelectCall& call_;
  int64_t heads_;
  int64_t kv_heads_;
  float* log_pairs_;
  uint8_t* seeing_queries_;
  uint8_t* seen_keys_;
};

// Fills `VisiblePairs`, one row of blocks at a time. Each task has its own counter.
//
// A band's pairs have a closed form. A mask with tensors is read into a byte for each key, once for
// all the queries that share its rows. So only a `keep` or a `tree` with a row for each query costs
// time for each pair.
class PairCounter {
 public:
  PairCounter(Arena& arena, const SelectCall& call, const VisiblePairs& visible);

  void count_row(int64_t sequence, int64_t head, int64_t row);

 private:
  // These two set `pairs_` and mark the tokens, for the row of blocks that has these queries.
  void count_in_band(int64_t sequence, Range queries);
  void count_in_tensors(int64_t sequence, int64_t head, Range queries);
  // The end of the queries from `query` on that have the same row in each of the mask's tensors.
  int64_t end_of_alike_queries(int64_t query) const;
  // Adds the pairs of such queries, from `first` to `end`, to `query_counts_`, and marks the
  // queries.
  void count_alike(RowIndex first, int64_t end, const Band& band);
  // The runs of keys that the mask's own blocks show to a query. Without blocks, that is all keys.
  std::span<const Range> runs_of(RowIndex query);
  // Sets `shown_` for these keys, from the mask's `keep` and `tree`.
  void find_shown(RowIndex query, const Band& band, Range keys);
  // Adds `query_counts_` to `pairs_` for these keys, and marks those that are seen.
  void add_query_counts(Range keys, uint8_t* seen_keys);

  const SelectCall& call_;
  const VisiblePairs& visible_;
  int64_t* pairs_;  // For each block of the row.
  Range* runs_;     // The last result of `runs_of`.
  size_t run_count_ = 0;
  const std::byte* row_of_runs_ = nullptr;  // The row of the mask's blocks that gave `runs_`.
  uint8_t* shown_;                          // For each key, 1 if the current query sees it.
  uint8_t* query_counts_;  // For each key, how many of the queries being counted see it.
};

}  // namespace splitcore
