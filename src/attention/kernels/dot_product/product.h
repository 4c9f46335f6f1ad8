// The matrix product that the dot-product kernels are built on. It multiplies WordRows, which hold
// K or V, by a panel of packed queries or weights, which is words [depth][kVectors * kLanes]. The
// depth is the number of words that each dot product runs over.
//
// VectorProduct below and TileProduct in tile_product.h have the same interface:
//
//   RowFormat, PanelFormat   The formats of the two operands, from formats.h.
//   kDepthMultiple           The depth must be padded to a multiple of this.
//   enter(), leave()         See DotKernels.
//   multiply<kVectors>(rows, panel, ahead, finish)
//                            Calls finish(row, v, sums) with the dot products, as floats, of each
//                            of `rows` with the panel's vector v. It may read rows, and call
//                            `finish` for them, up to the next multiple of kLanes.
#pragma once

#include "attention/kernels/dot_product/formats.h"
#include "attention/kernels/prefetcher.h"

namespace splitcore {
namespace {

// `count` rows of `depth` packed words. Each row is a key of K, or a column of V.
struct WordRows {
  const uint32_t* words;  // [count][pitch]
  int64_t pitch;
  int count;
  int depth;
};

SPLITCORE_INLINE Vec to_floats(Vec sums) { return sums; }
SPLITCORE_INLINE Vec to_floats(IntVec sums) { return __builtin_convertvector(sums, Vec); }

// The product on vector registers. Each word of a row is broadcast, and kAddDots(sums, panel's
// words, row's word) adds the dot product of the two words in each lane.
template <class Rows, class Panel, class Sums, void (*kAddDots)(Sums&, BitsVec, BitsVec)>
struct VectorProduct {
  using RowFormat = Rows;
  using PanelFormat = Panel;
  static constexpr int kDepthMultiple = 1;

  static void enter() noexcept {}
  static void leave() noexcept {}

  template <int kVectors, class Finish>
  SPLITCORE_INLINE static void multiply(WordRows rows, const uint32_t* panel,
                                        const Lookahead& ahead, const Finish& finish) {
    // The rows in one register tile. AVX2 has only two rows in a tile: it needs spare registers for
    // its products, and its integer additions have no latency to hide.
    constexpr int kGroupRows = kRegisters == 32 ? smaller(8, kLanes) : 2;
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
      for (int word = 0; word < rows.depth; ++word)
        add_word(zeros, word, Rows::kZero * 0x01010101U);
    }

    Prefetcher prefetcher(ahead, (rows.count + kGroupRows - 1) / kGroupRows);
    for (int64_t first = 0; first < rows.count; first += kGroupRows) {
      prefetcher.advance();
      const uint32_t* const row = rows.words + first * rows.pitch;
      Sums group_sums[kGroupRows][kVectors];
      SPLITCORE_UNROLL
      for (auto& sums : group_sums) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = Sums{} - zeros[v];
      }
#pragma GCC unroll 4
      for (int64_t word = 0; word < rows.depth; ++word) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kGroupRows; ++i) {
          add_word(group_sums[i], word, row[i * rows.pitch + word]);
        }
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupRows; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) finish(first + i, v, to_floats(group_sums[i][v]));
      }
    }
  }
};

}  // namespace
}  // namespace splitcore
