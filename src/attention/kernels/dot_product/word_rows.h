// The two layouts of the rows that the products in product.h multiply by a panel.
#pragma once

#include "attention/kernels/key_addresses.h"

namespace splitcore {
namespace {

// Rows of packed words, each a key of K or a column of V. A list's width counts words, and is the
// depth.
struct WordRows : RowList {
  // Returns a function of (i, word) that points to a word of row first + i, for i below kCount.
  template <int kCount>
  SPLITCORE_INLINE auto group(int first) const {
    const std::byte* rows[kCount];
    find_rows(*this, first, rows);
    return [rows](int i, int64_t word) __attribute__((always_inline)) {
      return rows[i] + word * sizeof(uint32_t);
    };
  }
};

// The same, but with the words as [depth][pitch]. V can be packed like this with no transposing.
struct InterleavedRows {
  const uint32_t* words;
  int64_t pitch;
  int count;
  int width;

  template <int kCount>
  SPLITCORE_INLINE auto group(int first) const {
    return [ rows = words + first, pitch = pitch ](int i, int64_t word)
        __attribute__((always_inline)) {
      return rows + word * pitch + i;
    };
  }
};

}  // namespace
}  // namespace splitcore
