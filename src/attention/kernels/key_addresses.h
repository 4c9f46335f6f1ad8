// Finds the addresses of a strip's rows of K or V, for kernels that take whole groups of keys.
//
// The last group may reach past the end of the strip. The missing keys then get the addresses of
// other keys in use, so no kernel reads a slot past a sequence's length.
#pragma once

#include "attention/kernels/kernel_table.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// Sets `found` to the addresses of the kGroupKeys rows that start at row `first`.
template <int kGroupKeys>
SPLITCORE_INLINE void find_rows(const RowList& rows, int first,
                                const std::byte* (&found)[kGroupKeys]) {
  static_assert(kGroupKeys <= kRowListSlack);
  if (rows.offsets_bytes != nullptr) {
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroupKeys; ++i) found[i] = rows.base + rows.offsets_bytes[first + i];
  } else if (first + kGroupKeys <= rows.count) {
    found[0] = rows.base + first * rows.stride_bytes;
    SPLITCORE_UNROLL
    for (int i = 1; i < kGroupKeys; ++i) found[i] = found[i - 1] + rows.stride_bytes;
  } else {
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroupKeys; ++i) {
      found[i] = rows.base + smaller(first + i, rows.count - 1) * rows.stride_bytes;
    }
  }
}

// Evenly spaced rows. `at` returns the address that lies `column_bytes` into a key's row.
struct StridedRows {
  const std::byte* base;
  int64_t stride_bytes;
  int count;
  int width;

  SPLITCORE_INLINE const std::byte* at(int64_t key, int64_t column_bytes) const {
    return base + column_bytes + key * stride_bytes;
  }
};

// Rows that have a list of offsets, with the same interface as StridedRows.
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
// for each and never tests which it has. `body` may read keys up to the next multiple of
// kGroupKeys. There must be at most kMaxStripKeys rows.
template <int kGroupKeys, class Body>
SPLITCORE_INLINE void with_row_form(const RowList& rows, const Body& body) {
  static_assert(kGroupKeys <= kRowListSlack && kMaxStripKeys % kGroupKeys == 0);
  const int64_t* offsets = rows.offsets_bytes;
  if (offsets == nullptr && rows.count % kGroupKeys == 0) {
    body(StridedRows{rows.base, rows.stride_bytes, rows.count, rows.width});
    return;
  }
  // Evenly spaced rows whose last group is incomplete get a list that repeats the last row.
  int64_t padded_offsets[kMaxStripKeys];
  if (kGroupKeys > 1 && offsets == nullptr) {
    for (int key = 0; key < rows.count + kGroupKeys - rows.count % kGroupKeys; ++key) {
      padded_offsets[key] = smaller(key, rows.count - 1) * rows.stride_bytes;
    }
    offsets = padded_offsets;
  }
  body(ListedRows{rows.base, offsets, rows.count, rows.width});
}

}  // namespace
}  // namespace splitcore
