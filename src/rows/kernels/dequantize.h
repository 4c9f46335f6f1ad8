// The kernel that turns rows of codes into float32 values. In this file a block is
// Scaling::kBlockWidth columns, the size of an MX block, whichever way the scales are laid out.
#pragma once

#include "rows/kernels/convert.h"

namespace splitcore {
namespace {

constexpr int kBlockVectors = Scaling::kBlockWidth / kLanes;

// Reads one block of dense codes. `Elements` may have its own `read_block`, if converting a whole
// block takes fewer instructions than converting it one vector at a time.
template <class Elements>
SPLITCORE_INLINE void read_block(const std::byte* from, Vec (&codes)[kBlockVectors]) {
  if constexpr (requires { Elements::read_block(from, codes); }) {
    Elements::read_block(from, codes);
  } else {
    SPLITCORE_UNROLL
    for (int i = 0; i < kBlockVectors; ++i) {
      codes[i] = Elements::read(from + bytes_before<Elements>(i * kLanes));
    }
  }
}

// Does the work of `dequantize_rows` for one layout of the scales. `factor` loads a vector of
// scales or offsets, and takes (array, row, block, column within the block).
template <class Elements, bool kHasOffset, class Factor>
SPLITCORE_INLINE void dequantize_with(RowList rows, int64_t stride, Scaling scaling, float* staged,
                                      int pitch, const Factor& factor) {
  constexpr int kBlock = Scaling::kBlockWidth;
  const int64_t dense_blocks = dense_width<Elements>(rows.width, stride) / kBlock;
  for (int64_t row = 0; row < rows.count; ++row, staged += pitch) {
    const std::byte* const codes = rows.row(row);
    const auto value_of = [&](Vec code, int64_t block, int64_t column) {
      if constexpr (kHasOffset) code += factor(scaling.offset, row, block, column);
      return code * factor(scaling.scale, row, block, column);
    };
#pragma GCC unroll 2
    for (int64_t block = 0; block < dense_blocks; ++block) {
      Vec values[kBlockVectors];
      read_block<Elements>(codes + bytes_before<Elements>(block * kBlock), values);
      SPLITCORE_UNROLL
      for (int i = 0; i < kBlockVectors; ++i) values[i] = value_of(values[i], block, i * kLanes);
      SPLITCORE_UNROLL
      for (int i = 0; i < kBlockVectors; ++i)
        store(staged + block * kBlock + i * kLanes, values[i]);
    }
    const int64_t done = dense_blocks * kBlock;
    if (done == rows.width) continue;
    for_each_vector<Elements>(
        codes + bytes_before<Elements>(done), stride, static_cast<int>(rows.width - done),
        [&](int64_t column, Vec code, int count) {
          const Vec values = value_of(code, dense_blocks + column / kBlock, column % kBlock);
          store(staged + done + column, lane_indices() < count ? values : Vec{});
        });
  }
}

// Sets `staged`, float32 [rows][pitch], to (code + offset) * scale, and pads each row with zeros to
// a whole vector. Per-column scales and offsets are read up to the next whole vector.
template <class Elements>
void dequantize_rows(const RowList& rows, int64_t stride, const Scaling& scaling, float* staged,
                     int pitch) noexcept {
  const auto run = [&](const auto& factor) {
    if (scaling.offset == nullptr) {
      dequantize_with<Elements, false>(rows, stride, scaling, staged, pitch, factor);
    } else {
      dequantize_with<Elements, true>(rows, stride, scaling, staged, pitch, factor);
    }
  };
  const int64_t blocks = scaling.blocks;
  if (blocks == Scaling::kPerColumn) {
    run([](const float* array, int64_t /*row*/, int64_t block, int64_t column) {
      return load(array + block * Scaling::kBlockWidth + column);
    });
  } else {
    run([blocks, block_stride = int64_t{blocks > 1 ? 1 : 0}](const float* array, int64_t row,
                                                             int64_t block, int64_t /*column*/) {
      return splat(array[row * blocks + block * block_stride]);
    });
  }
}

}  // namespace
}  // namespace splitcore
