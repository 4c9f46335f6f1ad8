#pragma once

#include <algorithm>

#include "attention/kernels/kernel_table.h"
#include "core/row_array.h"
#include "runtime/arena.h"

namespace splitcore {

// The rows that a thread will read or write after its current row block, which the kernels prefetch
// meanwhile. In layout "bshd" or with grouped heads, neighbouring rows lie far apart, so the CPU's
// own prefetcher does not find them.
class UpcomingRows {
 public:
  explicit UpcomingRows(Arena& arena) : addresses_(arena.take<int64_t>(kMostChunks)) {}

  void clear() { next_ = end_ = 0; }

  // Adds the rows index_of(0) to index_of(count - 1), as far as there is room.
  template <class Byte, class IndexOf>
  void add(const BasicRowArray<Byte>& array, int64_t count, const IndexOf& index_of) {
    if (!array.has_dense_rows()) return;
    for (int64_t row = 0; row < count && end_ < kMostChunks; ++row) {
      const auto first = reinterpret_cast<int64_t>(array.row(index_of(row)));
      for (int64_t at = 0; at < array.row_bytes() && end_ < kMostChunks;
           at += kPrefetchChunkBytes) {
        addresses_[end_++] = first + at;
      }
    }
  }

  // Divides the rows between this many calls of `take`.
  void spread_over(int64_t calls) { share_ = ceil_div(end_, calls); }

  Lookahead take() {
    const int chunks = std::min(share_, end_ - next_);
    const int64_t* const first = addresses_ + next_;
    next_ += chunks;
    return {first, first + ceil_div(chunks, 2), chunks, /*into_l1=*/false};
  }

 private:
  static constexpr int kMostChunks = (256 << 10) / kPrefetchChunkBytes;  // Half of a small L2.

  int64_t* addresses_;
  int next_ = 0;
  int end_ = 0;
  int share_ = 0;
};

}  // namespace splitcore
