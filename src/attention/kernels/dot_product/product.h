// A product multiplies rows of packed words by a panel of them, which is [depth][kVectors *
// kLanes]. It has:
//   RowFormat, PanelFormat   what the words hold
//   kDepthMultiple           depths are padded to this many words
//   enter(), leave()         see DotKernels
//   multiply<kVectors>(rows, panel, ahead, finish)
//                            calls finish(row, vector, its sums as floats), up to the next multiple
//                            of the lanes in rows at most
#pragma once

#include "attention/kernels/dot_product/formats.h"
#include "attention/kernels/prefetcher.h"

namespace splitcore {
namespace {

struct WordRows {
  const uint32_t* words;  // [count][pitch]
  int64_t pitch;
  int count;
  int depth;
};

SPLITCORE_INLINE Vec to_floats(Vec sums) { return sums; }
SPLITCORE_INLINE Vec to_floats(IntVec sums) { return __builtin_convertvector(sums, Vec); }

// On an instruction that adds, to each lane, the dot product of a word of the panel and one of a
// row.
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
    // AVX2 needs spare registers for its products, and its integer sums have no latency to hide.
    constexpr int kStep = kRegisters == 32 ? smaller(8, kLanes) : 2;
    const auto add_word = [panel](Sums(&sums)[kVectors], int64_t word, uint32_t of_row)
        __attribute__((always_inline)) {
      SPLITCORE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        kAddDots(sums[v], load_as<BitsVec>(panel + (word * kVectors + v) * kLanes),
                 BitsVec{} + of_row);
      }
    };

    // What a row of zeros would give, if zero has another code.
    Sums zeros[kVectors] = {};
    if constexpr (Rows::kZero != 0) {
      for (int word = 0; word < rows.depth; ++word)
        add_word(zeros, word, Rows::kZero * 0x01010101U);
    }

    Prefetcher prefetcher(ahead, (rows.count + kStep - 1) / kStep);
    for (int64_t first = 0; first < rows.count; first += kStep) {
      prefetcher.advance();
      const uint32_t* const row = rows.words + first * rows.pitch;
      Sums tile[kStep][kVectors];
      SPLITCORE_UNROLL
      for (auto& sums : tile) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[v] = Sums{} - zeros[v];
      }
#pragma GCC unroll 4
      for (int64_t word = 0; word < rows.depth; ++word) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kStep; ++i) add_word(tile[i], word, row[i * rows.pitch + word]);
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) finish(first + i, v, to_floats(tile[i][v]));
      }
    }
  }
};

}  // namespace
}  // namespace splitcore
