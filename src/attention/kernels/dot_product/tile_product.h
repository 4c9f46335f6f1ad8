// The matrix product that product.h describes, on AMX. An AMX tile is kLanes rows of kLanes words.
#pragma once

#include <type_traits>

#include "attention/kernels/dot_product/make_kernels.h"

namespace splitcore {
namespace {

// Multiplies kLanes rows at a time by the whole panel. The rows must be signed bytes or bfloat16.
// The calling thread must have called `enter`.
template <class Rows, class Panel>
struct TileProduct {
  using RowFormat = Rows;
  using PanelFormat = Panel;
  static constexpr bool kTakesAnyRows = false;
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
      for_each<kVectors>([]<int kVector> { zero_tile<kSumsTile + kVector>(); });
      for (int64_t word = 0; word < rows.width; word += kLanes) {
        load_tile<kRowsTile>(rows.row(first) + word * sizeof(uint32_t), rows.stride_bytes);
        for_each<kVectors>([&]<int kVector> {
          load_tile<kPanelTile + kVector>(panel + (word * kVectors + kVector) * kLanes,
                                          kPanelBytes);
          add_tiles<kVector>();
        });
      }
      std::conditional_t<Rows::kHasUnit, IntVec, Vec> sums[kLanes][kVectors];
      for_each<kVectors>(
          [&]<int kVector> { store_tile<kSumsTile + kVector>(&sums[0][kVector], kPanelBytes); });
      for (int i = 0; i < kLanes; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) finish(first + i, v, to_floats(sums[i][v]));
      }
    }
  }

 private:
  // The numbers of the AMX tile registers. The sums and the panel each take one register for each
  // of the panel's vectors, starting from these.
  static constexpr int kSumsTile = 0;
  static constexpr int kPanelTile = kSumsTile + kPrefillPanels;
  static constexpr int kRowsTile = kPanelTile + kPrefillPanels;

  // Calls visit<0>() to visit<kCount - 1>(), because a register's number must be a constant.
  template <int kCount, class Visit>
  SPLITCORE_INLINE static void for_each(const Visit& visit) {
    if constexpr (kCount > 1) for_each<kCount - 1>(visit);
    visit.template operator()<kCount - 1>();
  }

  template <int kVector>
  SPLITCORE_INLINE static void add_tiles() {
    if constexpr (Rows::kHasUnit) {
      constexpr bool kSignedPanel = std::is_same_v<Panel, SignedBytes>;
      add_byte_tiles<kSumsTile + kVector, kRowsTile, kPanelTile + kVector, kSignedPanel>();
    } else {
      add_bfloat16_tiles<kSumsTile + kVector, kRowsTile, kPanelTile + kVector>();
    }
  }
};

constexpr DotKernels make_tile_int8() {
  return make_dot_kernels<TileProduct<SignedBytes, SignedBytes>,
                          TileProduct<SignedBytes, ByteWeights>>();
}

constexpr DotKernels make_tile_bfloat16() {
  return make_bfloat16_on<TileProduct<BFloat16Format, BFloat16Format>>();
}

}  // namespace
}  // namespace splitcore
