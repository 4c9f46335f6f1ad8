// The matrix product that the dot-product kernels are built on. It multiplies packed rows, which
// hold K or V, by a panel of packed queries or weights, which is words [depth][kVectors * kLanes].
// The depth is the number of words that each dot product runs over.
//
// VectorProduct below and TileProduct in tile_product.h have the same interface:
//
//   RowFormat, PanelFormat   The formats of the two operands, from formats.h.
//   kTakesAnyRows            True if it takes InterleavedRows, and WordRows with any addresses.
//   kDepthMultiple           The depth must be padded to a multiple of this.
//   enter(), leave()         See DotKernels.
//   multiply<kVectors>(rows, panel, ahead, finish)
//                            Calls finish(row, v, sums) with the dot products, as floats, of each
//                            of `rows` with the panel's vector v. It may read rows, and call
//                            `finish` for them, up to the next multiple of kLanes.
#pragma once

#include "attention/kernels/dot_product/formats.h"
#include "attention/kernels/dot_product/narrow_tile.h"
#include "attention/kernels/prefetcher.h"

namespace splitcore {
namespace {

// The product on vector registers. Each word of a row is broadcast, and kAddDots(sums, panel's
// words, row's word) adds the dot product of the two words in each lane.
template <class Rows, class Panel, class Sums, void (*kAddDots)(Sums&, BitsVec, BitsVec)>
struct VectorProduct {
  using RowFormat = Rows;
  using PanelFormat = Panel;
  static constexpr bool kTakesAnyRows = true;
  static constexpr int kDepthMultiple = Rows::kHasUnit ? 1 : 2;  // bfloat16 takes pairs of words.

  static void enter() noexcept {}
  static void leave() noexcept {}

  template <int kVectors, class PackedRows, class Finish>
  SPLITCORE_INLINE static void multiply(PackedRows rows, const uint32_t* panel,
                                        const Lookahead& ahead, const Finish& finish) {
    if constexpr (kVectors == 1 && !Rows::kHasUnit) {
      TileLoop<1> loop(ahead, (rows.count + kGroupRows - 1) / kGroupRows, rows.width);
      for (int64_t first = 0; first < rows.count; first += kGroupRows) {
        const auto word_of = rows.template group<kGroupRows>(static_cast<int>(first));
        NarrowTile<PackedRows, kGroupRows, kAddDots> tile;
        loop.run<2>([&](int64_t word) __attribute__((always_inline)) {
          tile.add_two_words(panel, word, word_of);
        });
        SPLITCORE_UNROLL
        for (int i = 0; i < kGroupRows; ++i) finish(first + i, 0, tile.result(i));
      }
    } else {
      multiply_by_words<kVectors>(rows, panel, ahead, finish);
    }
  }

 private:
  // The rows in one register tile. AVX2 has only two rows in a tile: it needs spare registers for
  // its products, and its integer additions have no latency to hide.
  static constexpr int kGroupRows = kRegisters == 32 ? smaller(8, kLanes) : 2;

  template <int kVectors, class PackedRows, class Finish>
  SPLITCORE_INLINE static void multiply_by_words(PackedRows rows, const uint32_t* panel,
                                                 const Lookahead& ahead, const Finish& finish) {
    // Two bfloat16 units with a latency of 6 cycles need 12 independent sums. A tile that has fewer
    // sums the even and the odd words apart.
    constexpr int kChains = !Rows::kHasUnit && kGroupRows * kVectors < 12 ? 2 : 1;
    const auto add_word = [panel](Sums(&sums)[kVectors], int64_t word, uint32_t of_row)
        __attribute__((always_inline)) {
      SPLITCORE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        kAddDots(sums[v], load_as<BitsVec>(panel + (word * kVectors + v) * kLanes),
                 BitsVec{} + of_row);
      }
    };

    // If the rows' codes are offset by kZero, each sum is too large by the panel's dot product with
    // a row whose codes are all kZero. `zeros` holds that excess, and the sums start from -zeros.
    Sums zeros[kVectors] = {};
    if constexpr (Rows::kZero != 0) {
      for (int word = 0; word < rows.width; ++word) {
        add_word(zeros, word, Rows::kZero * 0x01010101U);
      }
    }

    TileLoop<kVectors> loop(ahead, (rows.count + kGroupRows - 1) / kGroupRows, rows.width);
    for (int64_t first = 0; first < rows.count; first += kGroupRows) {
      const auto word_of = rows.template group<kGroupRows>(static_cast<int>(first));
      Sums group_sums[kChains][kGroupRows][kVectors] = {};
      SPLITCORE_UNROLL
      for (auto& sums : group_sums[0]) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] -= zeros[v];
      }
      loop.template run<kChains>([&](int64_t word) __attribute__((always_inline)) {
        SPLITCORE_UNROLL
        for (int chain = 0; chain < kChains; ++chain) {
          SPLITCORE_UNROLL
          for (int i = 0; i < kGroupRows; ++i) {
            add_word(group_sums[chain][i], word + chain,
                     load_as<uint32_t>(word_of(i, word + chain)));
          }
        }
      });
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupRows; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if constexpr (kChains == 2) group_sums[0][i][v] += group_sums[1][i][v];
          finish(first + i, v, to_floats(group_sums[0][i][v]));
        }
      }
    }
  }
};

}  // namespace
}  // namespace splitcore
