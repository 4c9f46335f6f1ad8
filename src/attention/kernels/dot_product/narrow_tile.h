// The register tile of a bfloat16 product whose panel is one vector, as in speculative decoding.
//
// If each word of a row were broadcast alone, every dot product would need a load of its own, and
// the loads would limit the speed. So two neighbouring words are broadcast together, the first to
// the even lanes and the second to the odd ones. They serve two dot products: one for each lane's
// own row of the panel, and one for the row of the lane beside it.
//
// Each specialisation, for a layout of word_rows.h, holds the sums of kRows rows and has:
//
//   add_two_words(panel, word, word_of)   Adds the products at the depths `word` and `word + 1`.
//   result(i)                             The dot products of row i with the panel.
//
// A result is the sum over the even words plus the sum over the odd words.
#pragma once

#include "attention/kernels/dot_product/word_rows.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE BitsVec broadcast_two_words(const void* from) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
  return __builtin_bit_cast(BitsVec, Pairs{} + load_as<uint64_t>(from));
}

// The even lanes of `even`, and the odd lanes of `odd`.
SPLITCORE_INLINE Vec alternate(Vec even, Vec odd) {
  return shuffle(even, odd, [](int lane) { return lane + lane % 2 * kLanes; });
}

template <class PackedRows, int kRows, auto kAddDots>
class NarrowTile;

// Neighbouring words are two depths of one row.
template <int kRows, auto kAddDots>
class NarrowTile<WordRows, kRows, kAddDots> {
 public:
  template <class WordOf>
  SPLITCORE_INLINE void add_two_words(const uint32_t* panel, int64_t word, const WordOf& word_of) {
    const auto first = load_as<Vec>(panel + word * kLanes);
    const auto second = load_as<Vec>(panel + (word + 1) * kLanes);
    const BitsVec own = bits_of(alternate(first, second));
    const BitsVec beside = bits_of(swap_lanes<1>(alternate(second, first)));
    SPLITCORE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const BitsVec words = broadcast_two_words(word_of(i, word));
      kAddDots(own_[i], own, words);
      kAddDots(beside_[i], beside, words);
    }
  }

  SPLITCORE_INLINE Vec result(int i) const { return own_[i] + swap_lanes<1>(beside_[i]); }

 private:
  Vec own_[kRows] = {};
  Vec beside_[kRows] = {};
};

// Neighbouring words are one depth of two rows.
template <int kRows, auto kAddDots>
class NarrowTile<InterleavedRows, kRows, kAddDots> {
 public:
  template <class WordOf>
  SPLITCORE_INLINE void add_two_words(const uint32_t* panel, int64_t word, const WordOf& word_of) {
    SPLITCORE_UNROLL
    for (int parity = 0; parity < 2; ++parity) {
      const auto own = load_as<Vec>(panel + (word + parity) * kLanes);
      SPLITCORE_UNROLL
      for (int pair = 0; pair < kRows / 2; ++pair) {
        const BitsVec words = broadcast_two_words(word_of(2 * pair, word + parity));
        kAddDots(own_[pair][parity], bits_of(own), words);
        kAddDots(beside_[pair][parity], bits_of(swap_lanes<1>(own)), words);
      }
    }
  }

  SPLITCORE_INLINE Vec result(int i) const {
    const Vec own = own_[i / 2][0] + own_[i / 2][1];
    const Vec beside = swap_lanes<1>(beside_[i / 2][0] + beside_[i / 2][1]);
    return i % 2 == 0 ? alternate(own, beside) : alternate(beside, own);
  }

 private:
  Vec own_[kRows / 2][2] = {};  // [pair of rows][parity of the depth]
  Vec beside_[kRows / 2][2] = {};
};

}  // namespace
}  // namespace splitcore
