// What all decode kernels have in common: the accumulator's layout, how they find rows of V, and
// how their tables are filled.
#pragma once

#include "attention/kernels/decode_table.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// The accumulator of a panel of kRows rows is float32 [vector of columns][kRows][kLanes]. If the
// width is not a multiple of kLanes, the last vector is moved back to end with the row, so that
// nothing past a row of V is read. It then repeats some columns of the vector before it.
//
// Returns the first column of the vector that would begin at `column` if none were moved.
SPLITCORE_INLINE int moved_back(int column, int width) {
  return smaller(column, larger(width - kLanes, 0));
}

// Copies the accumulator to `staged`, [kRows][pitch]. `pitch` must be at least kLanes.
template <int kRows>
void unpack_decode_accumulator(const float* accumulator, int width, float* staged,
                               int pitch) noexcept {
  for (int column = 0; column < width; column += kLanes) {
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row, accumulator += kLanes) {
      store(staged + row * pitch + moved_back(column, width), load(accumulator));
    }
  }
}

// Multiplies each column of the accumulator by its factor.
template <int kRows>
void scale_columns(const float* factors, int width, float* accumulator) noexcept {
  for (int column = 0; column < width; column += kLanes) {
    const Vec of_columns = load(factors + moved_back(column, width));
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row, accumulator += kLanes) {
      store(accumulator, load(accumulator) * of_columns);
    }
  }
}

// See `PanelKernels`.
template <int kRows>
void add_scaled_columns(const float* sums, const float* factors, int width, const float* rescale,
                        float* accumulator) noexcept {
  for (int column = 0; column < width; column += kLanes) {
    const Vec of_columns = load(factors + moved_back(column, width));
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row, sums += kLanes, accumulator += kLanes) {
      const Vec scaled = load(sums) * of_columns;
      store(accumulator, multiply_add(load(accumulator), splat(rescale[row]), scaled));
    }
  }
}

// `accumulate` sums a few vectors of columns in each sweep over the keys. It unrolls this many
// keys.
constexpr int kUnrolledKeys = 8;

// The addresses of a strip's rows of V, for its many sweeps. The list is filled to a multiple of
// kUnrolledKeys with the last row, so that no kernel reads a slot past a sequence's length.
class ValueRows {
 public:
  SPLITCORE_INLINE explicit ValueRows(const RowList& rows) : count(rows.count) {
    const std::byte* const base = rows.base;
    if (const int64_t* const offsets = rows.offsets_bytes) {
      for (int key = 0; key < count; ++key) rows_[key] = base + offsets[key];
    } else {
      for (int64_t key = 0, stride = rows.stride_bytes; key < count; ++key) {
        rows_[key] = base + key * stride;
      }
    }
    for (int key = count; key % kUnrolledKeys != 0; ++key) rows_[key] = rows_[count - 1];
  }

  SPLITCORE_INLINE const std::byte* operator[](int64_t key) const { return rows_[key]; }

  const int count;

 private:
  const std::byte* rows_[kMaxStripKeys];
};

// Fills `products`, [kDecodePanels], from the type that of_rows<kRows>() returns for each size.
template <int kSize = 0, class OfRows>
constexpr void fill_sizes(DecodeProducts* products, const OfRows& of_rows) {
  using Products = decltype(of_rows.template operator()<1 << kSize>());
  products[kSize] = {Products::pack_queries, Products::score, Products::accumulate};
  if constexpr (requires { Products::scale_queries(nullptr, nullptr, 0, nullptr); }) {
    products[kSize].scale_queries = Products::scale_queries;
  }
  if constexpr (kSize + 1 < kDecodePanels) fill_sizes<kSize + 1>(products, of_rows);
}

}  // namespace
}  // namespace splitcore
