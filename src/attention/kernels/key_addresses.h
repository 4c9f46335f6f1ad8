// The addresses of a strip's rows of K or V, for kernels that take keys in whole groups.
//
// A group may reach past the strip's last key. It then gets the addresses of other keys in use, so
// no kernel reads a slot past a sequence's length.
#pragma once

#include "attention/kernels/kernel_table.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// Finds the kGroup rows from `first` on.
template <int kGroup>
SPLITCORE_INLINE void find_rows(const RowList& rows, int first, const std::byte* (&found)[kGroup]) {
  static_assert(kGroup <= kRowListSlack);
  if (rows.offsets_bytes != nullptr) {
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroup; ++i) found[i] = rows.base + rows.offsets_bytes[first + i];
  } else if (first + kGroup <= rows.count) {
    found[0] = rows.base + first * rows.stride_bytes;
    SPLITCORE_UNROLL
    for (int i = 1; i < kGroup; ++i) found[i] = found[i - 1] + rows.stride_bytes;
  } else {
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroup; ++i) {
      found[i] = rows.base + smaller(first + i, rows.count - 1) * rows.stride_bytes;
    }
  }
}

// Evenly spaced rows, from one column on.
struct StridedRows {
  const std::byte* base;
  int64_t stride_bytes;
  int count;
  int width;

  SPLITCORE_INLINE const std::byte* at(int64_t key, int64_t column_bytes) const {
    return base + column_bytes + key * stride_bytes;
  }
};

// The same for rows that have a list of offsets.
struct ListedRows {
  const std::byte* base;
  const int64_t* offsets_bytes;
  int count;
  int width;

  SPLITCORE_INLINE const std::byte* at(int64_t key, int64_t column_bytes) const {
    return base + column_bytes + offsets_bytes[key];
  }
};

// Calls body(rows) with StridedRows or ListedRows, so that an inner loop over the keys is compiled
// for each and never tests which it has. `body` may read up to the next multiple of kGroup keys.
template <int kGroup, class Body>
SPLITCORE_INLINE void with_row_form(const RowList& rows, const Body& body) {
  static_assert(kGroup <= kRowListSlack && kMaxStripKeys % kGroup == 0);
  const int64_t* offsets = rows.offsets_bytes;
  if (offsets == nullptr && rows.count % kGroup == 0) {
    body(StridedRows{rows.base, rows.stride_bytes, rows.count, rows.width});
    return;
  }
  int64_t repeating_last[kMaxStripKeys];
  if (kGroup > 1 && offsets == nullptr) {
    for (int key = 0; key < rows.count + kGroup - rows.count % kGroup; ++key) {
      repeating_last[key] = smaller(key, rows.count - 1) * rows.stride_bytes;
    }
    offsets = repeating_last;
  }
  body(ListedRows{rows.base, offsets, rows.count, rows.width});
}

}  // namespace
}  // namespace splitcore
