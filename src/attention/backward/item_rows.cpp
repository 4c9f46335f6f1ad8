#include "attention/backward/item_rows.h"

#include <algorithm>

namespace splitcore {

ItemRows::ItemRows(const BackwardContext& context, const BackwardItem& item)
    : context_(context),
      item_(item),
      heads_(context.heads_of(item.range)),
      heads_together_(context.heads_together(item.range.sequence)) {}

HeadRows ItemRows::first() const { return first_seeing_block_of(all_rows_of(heads_.begin)); }

HeadRows ItemRows::after(const HeadRows& block) const {
  HeadRows rest = all_rows_of(block.first_head);
  rest.rows.begin = block.rows.end;
  return first_seeing_block_of(rest);
}

// The item's rows of the heads that are taken together, from this one on.
HeadRows ItemRows::all_rows_of(int64_t first_head) const {
  const int64_t step = heads_.size() / heads_together_;
  const auto rows_before = [&](int64_t row_of_group) {
    return ceil_div(row_of_group - (first_head - heads_.begin), step);
  };
  return {item_.range.sequence,
          first_head,
          heads_together_,
          {rows_before(item_.rows.begin), rows_before(item_.rows.end)}};
}

// `rows` must not be empty.
HeadRows ItemRows::first_block_of(HeadRows rows) const {
  const int64_t most_rows = context_.tiling.block_rows;
  const auto keep_first = [&rows](int64_t count) {
    rows.rows.end = std::min(rows.rows.end, rows.rows.begin + count);
  };
  const BlockGrid& grid = context_.forward.blocks;
  // Rows of blocks that would not fill a vector share a row block, and their scores are masked.
  if (grid.exists() && grid.size.queries >= ceil_div(kMaxLanes, rows.heads)) {
    keep_first(2 * most_rows);
    const int64_t edge = grid.end_of_alike_queries(
        rows.rectangle(), context_.forward.sequences[rows.sequence].starts(), item_.range.keys);
    const int64_t alike_rows = edge * rows.heads - rows.rows.begin;
    keep_first(alike_rows);
    // Two equal blocks run faster than a full one and a small one.
    if (alike_rows > most_rows) keep_first(round_up(ceil_div(alike_rows, 2), kMaxLanes));
  }
  keep_first(most_rows);
  return rows;
}

// The first row block that sees some of the item's keys, from `rows` on and then in later heads.
HeadRows ItemRows::first_seeing_block_of(HeadRows rows) const {
  for (; rows.first_head < heads_.end; rows = all_rows_of(rows.first_head + heads_together_)) {
    while (!rows.rows.empty()) {
      const HeadRows block = first_block_of(rows);
      if (context_.keys_seen_by(block.rectangle()).has_any(item_.range.keys)) return block;
      rows.rows.begin = block.rows.end;
    }
  }
  return {};
}

}  // namespace splitcore
