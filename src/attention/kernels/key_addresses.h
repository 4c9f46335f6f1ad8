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

}  // namespace
}  // namespace splitcore
