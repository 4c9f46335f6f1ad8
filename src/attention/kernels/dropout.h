// Decides which weights dropout keeps. It uses only 32-bit integer arithmetic, so every instruction
// set decides alike.
#pragma once

#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// Returns all ones in the lanes whose weights are kept. The lanes are the panel's entries from
// `first_row` on, and `keys` has each lane's key, counted from the strip's first.
//
// A key's random number is its position, offset by one half of the row's hash, after three rounds
// of multiplying and folding. The other half enters after the first round, so that no row repeats
// another's numbers at a shift. The multipliers are the golden ratio's and MurmurHash3's.
SPLITCORE_INLINE IntVec are_kept(const PanelDropout& dropout, int first_row, IntVec keys) {
  BitsVec bits = __builtin_bit_cast(BitsVec, keys) + dropout.first_key;
  bits = (bits + load_as<BitsVec>(dropout.start + first_row)) * 0x9E3779B9U;
  bits = (bits ^ bits >> 16 ^ load_as<BitsVec>(dropout.salt + first_row)) * 0x85EBCA6BU;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35U;
  return bits >= dropout.threshold;
}

// Zeroes the dropped weights, [keys][kRows]. It may write up to the next whole vector.
template <int kRows>
void drop_weights(const PanelDropout& dropout, int keys, float* weights) noexcept {
  using Layout = ScoreLayout<kRows>;
  for (int first_row = 0; first_row < Layout::kFloats; first_row += kLanes) {
    IntVec key = Layout::lane_keys();
    for (int first = 0; first < keys; first += Layout::kKeys, key += Layout::kKeys) {
      float* const at = weights + first * kRows + first_row;
      store(at, are_kept(dropout, first_row, key) ? load(at) : Vec{});
    }
  }
}

}  // namespace
}  // namespace splitcore
