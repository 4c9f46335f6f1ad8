#pragma once

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "attention/cpu/kv_cursor.h"
#include "attention/kernels/prefetch_chunk.h"

namespace splitcore {

// True if one token's heads lie close together in memory, as they do in layout "bshd". The gap from
// one head's row to the next may be up to the size of a row.
inline bool heads_adjoin(const RowArray& array) {
  return array.head_stride_bytes >= 0 && array.head_stride_bytes <= 2 * array.row_bytes();
}

// The addresses of memory that will be needed soon, divided between the next kernel calls.
class PrefetchList {
 public:
  PrefetchList(Arena& arena, const Tiling& tiling);

  // Replaces the list with the rows of K and V to prefetch while `current` is computed. If that
  // span has one head, they lie `ahead_keys` further on. Otherwise they are one head further on or,
  // if the heads are interleaved, they are all of `next`.
  void fill_ahead(const KvSpan& current, const KvSpan& next, int ahead_keys);
  // Adds the rows of q or of the output for these heads and slots of one sequence.
  void add_query_rows(const RowArray& array, int64_t sequence, Range heads, Range slots);
  // Divides the list between `kernel_calls` calls of `take`. If `chunks_now` is not 0, the driver
  // must call `prefetch_now` before and after each kernel, and each such call takes at most that
  // many chunks.
  void divide(int64_t kernel_calls, int chunks_now = 0);

  // Returns the chunks for the next kernel call to prefetch. They come from the two halves of the
  // list in turn: see `Lookahead`.
  Lookahead take() {
    const int64_t first = std::exchange(taken_, std::min(taken_ + chunks_per_call_, count_));
    return {at(first), at(first + 1), static_cast<int>(taken_ - first), into_l1_};
  }

  // Prefetches a few chunks at once, to keep the memory busy between kernel calls.
  void prefetch_now() {
    for (const int64_t end = std::min(taken_ + chunks_now_, count_); taken_ < end; ++taken_) {
      prefetch_chunk(*at(taken_), into_l1_);
    }
  }

 private:
  // The list has room for the keys of one lookup, with their scales and partly used lines. Rows
  // that do not fit in the list are not prefetched.
  static constexpr int64_t kCapacity = 2 * Tiling::kMostLookupBytes / kPrefetchChunkBytes;

  // The entry whose turn is `turn`, when the list's halves take turns.
  const int64_t* at(uint64_t turn) const { return chunks_ + turn % 2 * (count_ / 2) + turn / 2; }

  // Replaces the list with the spans' rows of K and then of V.
  void fill(std::initializer_list<KvSpan> spans);
  void add_operand(const StoredRows& rows, const KvSpan& span);
  // Adds the array's rows for the span. Several slots share a row of MX scales along the tokens.
  void add_array(const RowArray& array, const KvSpan& span, int log2_slots_per_row = 0);
  // Adds `rows` stretches of `bytes` each, which lie `stride` bytes apart.
  void add_rows(const std::byte* first, int64_t bytes, int64_t rows, int64_t stride);
  void add_chunks(int64_t address, int64_t count, int64_t stride);

  const RowKernels& kernels_;
  bool into_l1_;
  int64_t* chunks_;
  int64_t count_ = 0;
  int64_t taken_ = 0;
  int64_t chunks_per_call_ = 0;
  int64_t chunks_now_ = 0;
};

}  // namespace splitcore
