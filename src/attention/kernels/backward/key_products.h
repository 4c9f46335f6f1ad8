// The products that give the gradients of K and V. They sum over a block's rows, which the forward
// pass never does: the columns of q or d_out lie in the vector lanes, and the tile's elements are
// broadcast.
#pragma once

#include "attention/kernels/backward_table.h"
#include "attention/kernels/dot_product/product.h"

namespace splitcore {
namespace {

// `Product` has the interface of dot_product/product.h. Its "rows" are the tile's keys, and its
// "panel" is one chunk of the block's packed rows. Those are cut into chunks of two vectors of
// columns, and the last may have only one. A chunk is words [capacity / kWordRows][its columns].
template <class Product>
struct KeyProducts {
  using Format = typename Product::PanelFormat;
  static constexpr int kWordRows = kPerWord<Format>;
  static constexpr int kRowMultiple = larger(kLanes, kWordRows* Product::kDepthMultiple);
  static constexpr int kElementBytes = Format::kBits / 8;
  static constexpr int kChunkColumns = 2 * kLanes;

  SPLITCORE_INLINE static int chunk_vectors(const PackedRows& packed, int first_column) {
    return packed.width - first_column > kLanes ? 2 : 1;
  }

  // Returns a row's place in the chunk that starts at `first_column`.
  SPLITCORE_INLINE static uint32_t* words_of(const PackedRows& packed, int first_column, int row) {
    const int columns = chunk_vectors(packed, first_column) * kLanes;
    return packed.words + (first_column * packed.capacity + row * columns) / kWordRows;
  }

  static void pack_rows(const RowList& list, int first_row, const PackedRows& packed) noexcept {
    const RowList staged = list;  // A local copy, which no store can alias.
    for (int column = 0; column < packed.width; column += kChunkColumns) {
      const int vectors = chunk_vectors(packed, column);
      uint32_t* to = words_of(packed, column, first_row);
      for (int row = 0; row < staged.count; row += kWordRows) {
        for (int v = 0; v < vectors; ++v, to += kLanes) {
          const auto element = [&](int i) {
            const std::byte* const from = staged.base + (row + i) * staged.stride_bytes;
            return load(reinterpret_cast<const float*>(from) + column + v * kLanes);
          };
          if constexpr (kWordRows == 1) {
            store_as(to, element(0));
          } else {
            store_as(to, pack_across<Format>(splat(1), element));
          }
        }
      }
    }
  }

  template <int kRows>
  static void copy_to_tile(const float* from, int keys, std::byte* tile) noexcept {
    for (int key = 0; key < keys; ++key, from += kRows, tile += kTilePitchBytes) {
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; row += kLanes) {
        if constexpr (kWordRows == 1) {
          store_as(tile + row * kElementBytes, load(from + row));
        } else {
          store_bfloat16(tile + row * kElementBytes, load(from + row));
        }
      }
    }
  }

  static void add_to_keys(const std::byte* tile, int keys, const PackedRows& packed, int first_row,
                          int end_row, float* sums, int pitch) noexcept {
    const WordRows of_keys{{tile + first_row * kElementBytes, keys,
                            (end_row - first_row) / kWordRows, kTilePitchBytes}};
    for (int column = 0; column < packed.width; column += kChunkColumns) {
      const auto add = [=](int64_t key, int v, Vec products) __attribute__((always_inline)) {
        float* const at = sums + key * pitch + column + v * kLanes;
        store(at, load(at) + products);
        __builtin_prefetch(at + kChunkColumns);
      };
      const uint32_t* const chunk = words_of(packed, column, first_row);
      if (chunk_vectors(packed, column) == 2) {
        Product::template multiply<2>(of_keys, chunk, {}, add);
      } else {
        Product::template multiply<1>(of_keys, chunk, {}, add);
      }
    }
  }
};

// The products of the backward pass: three that it shares with the forward pass's kernels, and two
// on `Product`, which takes its rows in groups of up to `group_keys`.
template <class Product>
constexpr BackwardProducts make_backward_products(const DotKernels& forward,
                                                  int group_keys = kLanes) {
  using Keys = KeyProducts<Product>;
  const auto panel = [&]<int kVectors> {
    const DotKernels::Panel& of_size = forward.prefill[kVectors - 1];
    return BackwardProducts::Panel{of_size.pack_queries, of_size.score, of_size.accumulate,
                                   Keys::template copy_to_tile<kVectors * kLanes>};
  };
  return {.key_multiple = forward.key_multiple,
          .tile_key_multiple = group_keys,
          .row_multiple = Keys::kRowMultiple,
          .tile_element_bytes = Keys::kElementBytes,
          .pack_keys = forward.pack_keys[kFloat32Row],
          .pack_values = forward.pack_values[kFloat32Row],
          .pack_rows = Keys::pack_rows,
          .add_to_keys = Keys::add_to_keys,
          .prefill = {panel.template operator()<1>(), panel.template operator()<2>(),
                      panel.template operator()<3>()},
          .enter = Product::enter,
          .leave = Product::leave};
}

}  // namespace
}  // namespace splitcore
