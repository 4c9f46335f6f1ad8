// The products of product.h on AMX tiles, which are as wide and as high as a vector has lanes.
#pragma once

#include <type_traits>

#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {
namespace {

template <class Rows, class Panel>
struct TileProduct {
  using RowFormat = Rows;
  using PanelFormat = Panel;
  static constexpr int kDepthMultiple = kLanes;

  static void enter() noexcept { configure_tiles(); }
  static void leave() noexcept { release_tiles(); }

  template <int kVectors, class Finish>
  SPLITCORE_INLINE static void multiply(WordRows rows, const uint32_t* panel,
                                        const Lookahead& ahead, const Finish& finish) {
    constexpr int64_t kPanelBytes = kVectors * sizeof(Vec);
    Prefetcher prefetcher(ahead, vectors_for(rows.count));
    for (int64_t first = 0; first < rows.count; first += kLanes) {
      prefetcher.advance();
      for_each<kVectors>([]<int kVector> { zero_tile<kSums + kVector>(); });
      for (int64_t word = 0; word < rows.depth; word += kLanes) {
        load_tile<kRows>(rows.words + first * rows.pitch + word, rows.pitch * sizeof(uint32_t));
        for_each<kVectors>([&]<int kVector> {
          load_tile<kPanel + kVector>(panel + (word * kVectors + kVector) * kLanes, kPanelBytes);
          add_tiles<kVector>();
        });
      }
      std::conditional_t<Rows::kHasUnit, IntVec, Vec> sums[kLanes][kVectors];
      for_each<kVectors>(
          [&]<int kVector> { store_tile<kSums + kVector>(&sums[0][kVector], kPanelBytes); });
      for (int i = 0; i < kLanes; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) finish(first + i, v, to_floats(sums[i][v]));
      }
    }
  }

 private:
  // Tile registers. The sums and the panel have one for each vector.
  static constexpr int kSums = 0;
  static constexpr int kPanel = kSums + kPrefillPanels;
  static constexpr int kRows = kPanel + kPrefillPanels;

  template <int kCount, class Visit>
  SPLITCORE_INLINE static void for_each(const Visit& visit) {
    if constexpr (kCount > 1) for_each<kCount - 1>(visit);
    visit.template operator()<kCount - 1>();
  }

  template <int kVector>
  SPLITCORE_INLINE static void add_tiles() {
    if constexpr (Rows::kHasUnit) {
      constexpr bool kSignedPanel = std::is_same_v<Panel, SignedBytes>;
      add_byte_tiles<kSums + kVector, kRows, kPanel + kVector, kSignedPanel>();
    } else {
      add_bfloat16_tiles<kSums + kVector, kRows, kPanel + kVector>();
    }
  }
};

constexpr DotKernels make_tile_int8() {
  return make_dot_kernels<TileProduct<SignedBytes, SignedBytes>,
                          TileProduct<SignedBytes, ByteWeights>>();
}

constexpr DotKernels make_tile_bfloat16() {
  return make_dot_kernels<TileProduct<BFloat16Format, BFloat16Format>>();
}

}  // namespace
}  // namespace splitcore
