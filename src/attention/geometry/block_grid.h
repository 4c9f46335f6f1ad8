#pragma once

#include <cstdint>

#include "attention/geometry/kept_keys.h"

namespace splitcore {

// A borrowed view of a block mask as bits: [sequence][head][row of blocks][column of blocks], with
// each row in whole words. `BlockMask` owns them. Blocks are indexed as `mask.keep` is.
//
// A default object stands for no block mask.
struct BlockGrid {
  const uint64_t* words = nullptr;
  // The stride of an axis that broadcasts is 0.
  int64_t sequence_stride_words = 0;
  int64_t head_stride_words = 0;
  int64_t row_stride_words = 0;
  int64_t q_heads_each = 1;  // The query heads that share one index of the head axis.
  BlockSize size{1, 1};      // A block is larger than any sequence along an axis that broadcasts.
  DenseMaskIndex index;

  SPLITCORE_HOST_DEVICE bool exists() const { return words != nullptr; }

  // The row of blocks that a query falls in.
  SPLITCORE_HOST_DEVICE int64_t row_of(int64_t query, SequenceStarts starts) const {
    return index.row(query, starts.q) / size.queries;
  }
  // The first query after `query` that falls in the next row of blocks.
  int64_t next_row_query(int64_t query, SequenceStarts starts) const {
    return query + size.queries - index.row(query, starts.q) % size.queries;
  }

  // The bits of one row of blocks.
  SPLITCORE_HOST_DEVICE const uint64_t* words_of(QueryRow row, SequenceStarts starts) const {
    return words + row.sequence * sequence_stride_words +
           row.head / q_heads_each * head_stride_words +
           row_of(row.query, starts) * row_stride_words;
  }

  SPLITCORE_HOST_DEVICE KeptKeys kept_for(const RowRectangle& rows, SequenceStarts starts) const {
    if (!exists()) return {};
    const int64_t heads = (rows.heads.end - 1) / q_heads_each - rows.heads.begin / q_heads_each + 1;
    const int64_t block_rows =
        row_of(rows.queries.end - 1, starts) - row_of(rows.queries.begin, starts) + 1;
    return {words_of(rows.first(), starts),
            {head_stride_words == 0 ? 1 : heads, head_stride_words},
            {row_stride_words == 0 ? 1 : block_rows, row_stride_words},
            {size.keys, index, starts.kv}};
  }

  // The first of the rectangle's queries that keeps other blocks of `keys` than those before it, or
  // else the end of its queries. It is the first query of a row of blocks.
  int64_t end_of_alike_queries(const RowRectangle& rows, SequenceStarts starts, Range keys) const {
    int64_t edge = next_row_query(rows.queries.begin, starts);
    while (edge < rows.queries.end &&
           kept_for({rows.sequence, rows.heads, {edge - 1, edge + 1}}, starts).agree_on(keys)) {
      edge += size.queries;
    }
    return smaller(edge, rows.queries.end);
  }
};

}  // namespace splitcore
