// The `Words` types (see pair_loops.h) that read codes as 16-bit integers. Each also has:
//
//   Elements   The type that reads the same codes as floats.
//   kFactor    The value that the integer 1 stands for.
//   kLargest   The largest magnitude among the integers.
#pragma once

#include "attention/kernels/decode/chunk_order.h"
#include "rows/kernels/codes.h"

namespace splitcore {
namespace {

struct Int8Words {
  using Elements = Int8Elements;
  using Order = InOrder;
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;
  static constexpr float kLargest = 128;

  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* from) {
    return load_two_int8_as_16(from);
  }
};

// A chunk of 4-bit codes fills a quarter of a vector, with four codes in each 16 bits. It is loaded
// into all four quarters, and quarter i takes code i of each 16 bits. Returns where that code
// begins, for each lane.
SPLITCORE_INLINE BitsVec nibble_places() {
  return __builtin_bit_cast(BitsVec, lane_indices() / (kLanes / 4) * 4);
}

struct Int4Words {
  using Elements = PairedNibbleElements<Int4Codes>;
  using Order = EveryFourthOrder;
  static constexpr int kBits = 4;
  static constexpr float kFactor = 1;
  static constexpr float kLargest = 8;

  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* from) {
    using Signed = int16_t __attribute__((vector_size(sizeof(TwoBits16Vec))));
    const BitsVec at_top = load_four_times(from) << (12 - nibble_places());
    return __builtin_bit_cast(TwoBits16Vec, __builtin_bit_cast(Signed, at_top) >> 12);
  }
};

// Twice an E2M1 value is a whole number from -12 to 12.
struct Float4E2M1Words {
  using Elements = PairedNibbleElements<Float4E2M1Codes>;
  using Order = EveryFourthOrder;
  static constexpr int kBits = 4;
  static constexpr float kFactor = 0.5;
  static constexpr float kLargest = 12;

  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* from) {
    // The table holds each number plus 12. The high byte of each 16 bits looks up code 0, and so
    // gets 12 too.
    constexpr SixteenBytes kTable = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const BitsVec codes = (load_four_times(from) >> nibble_places()) & 0x000F000F;
    return __builtin_bit_cast(TwoBits16Vec, look_up_bytes(kTable, codes)) - 0x0C0C;
  }
};

}  // namespace
}  // namespace splitcore
