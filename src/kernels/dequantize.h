#pragma once

#include "kernels/rows.h"

namespace splitcore {
namespace {

// factor(values, row, column) is the vector of scales or offsets for that place.
template <class Elements, class Factor>
SPLITCORE_INLINE void dequantize_with(const RowList& list, int64_t stride, const Scaling& scaling,
                                      float* staged, int pitch, const Factor& factor) {
  const RowList rows = list;
  const float* const scale = scaling.scale;
  const float* const offset = scaling.offset;
  for (int row = 0; row < rows.count; ++row, staged += pitch) {
    const std::byte* const codes = rows.starts[row] + rows.offset_bytes;
    const auto put = [&](int64_t column, Vec values, int count) {
      values *= factor(scale, row, column);
      store(staged + column, count == kLanes ? values : (lane_indices() < count ? values : Vec{}));
    };
    if (offset == nullptr) {
      for_each_vector<Elements>(codes, stride, rows.width, put);
    } else {
      for_each_vector<Elements>(codes, stride, rows.width, [&](int64_t column, Vec values, int n) {
        put(column, values + factor(offset, row, column), n);
      });
    }
  }
}

template <class Elements>
void dequantize_rows(const RowList& rows, int64_t stride, const Scaling& scaling, float* staged,
                     int pitch) noexcept {
  if (scaling.blocks == Scaling::kPerColumn) {
    dequantize_with<Elements>(
        rows, stride, scaling, staged, pitch,
        [](const float* values, int /*row*/, int64_t column) { return load(values + column); });
    return;
  }
  const int64_t blocks = scaling.blocks;
  const int shift = blocks == 1 ? 31 : __builtin_ctz(Scaling::kBlockWidth);
  dequantize_with<Elements>(rows, stride, scaling, staged, pitch,
                            [=](const float* values, int row, int64_t column) {
                              return splat(values[row * blocks + (column >> shift)]);
                            });
}

}  // namespace
}  // namespace splitcore
