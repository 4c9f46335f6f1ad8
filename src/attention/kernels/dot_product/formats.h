// The elements that dot-product instructions take, several to a 32-bit word.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// code = round(value / unit) + kZero. The largest magnitude is kMost units; with kLimitsPairs, so
// is the largest sum of two neighbours' magnitudes.
template <int kWidth, int kMost, int kZeroCode = 0, bool kPairs = false>
struct IntegerFormat {
  static constexpr int kBits = kWidth;
  static constexpr bool kHasUnit = true;
  static constexpr int kZero = kZeroCode;
  static constexpr bool kLimitsPairs = kPairs;

  SPLITCORE_INLINE static Vec unit_for(Vec top) {
    return maximum(splat(__FLT_MIN__), top * (1.0F / kMost));
  }

  // The addition rounds, and leaves the code in the low bits.
  SPLITCORE_INLINE static BitsVec encode(Vec value, Vec inverse_unit) {
    return bits_of(multiply_add(value, inverse_unit, splat(0x1.8p23F + kZero)));
  }
};

struct BFloat16Format {
  static constexpr int kBits = 16;
  static constexpr bool kHasUnit = false;
  static constexpr int kZero = 0;

  // Only weights are ever rounded, so ties need no care.
  SPLITCORE_INLINE static BitsVec encode(Vec value, Vec /*inverse_unit*/) {
    return (bits_of(value) + 0x8000) >> 16;
  }
};

using SignedBytes = IntegerFormat<8, 127>;
using OffsetBytes = IntegerFormat<8, 127, 128>;
using ByteWeights = IntegerFormat<8, 255>;

template <class Format>
constexpr int kPerWord = 32 / Format::kBits;

// Each lane's word holds that lane of element(0), element(1) and so on.
template <class Format, class Element>
SPLITCORE_INLINE BitsVec pack_across(Vec inverse_unit, const Element& element) {
  constexpr uint32_t kMask = (1U << Format::kBits) - 1;
  BitsVec words{};
  SPLITCORE_UNROLL
  for (int i = 0; i < kPerWord<Format>; ++i) {
    words |= (Format::encode(element(i), inverse_unit) & kMask) << i * Format::kBits;
  }
  return words;
}

// The greatest of some magnitudes, or NaN if any of them is not finite.
class Peak {
 public:
  SPLITCORE_INLINE void add(Vec size) {
    // As integers, NaNs are the greatest of all.
    const auto bits = __builtin_bit_cast(IntVec, size);
    top_ = bits > top_ ? bits : top_;
  }
  SPLITCORE_INLINE Vec in_each_lane() const {
    const auto top = __builtin_bit_cast(Vec, top_);
    return top + top * 0;
  }
  template <int kDistance = 1>
  SPLITCORE_INLINE Vec over_all_lanes() {
    if constexpr (kDistance == kLanes) {
      return in_each_lane();
    } else {
      add(swap_lanes<kDistance>(__builtin_bit_cast(Vec, top_)));
      return over_all_lanes<2 * kDistance>();
    }
  }

 private:
  IntVec top_{};
};

// Encodes the row whose vectors are part(0), part(kLanes) and so on into `count` words, and returns
// its unit. Words past its last vector are zero.
template <class Format, class Part>
SPLITCORE_INLINE float pack_along(int width, const Part& part, uint32_t* words, int count) {
  Vec unit = splat(1);
  if constexpr (Format::kHasUnit) {
    Peak peak;
    for (int column = 0; column < width; column += kLanes) {
      const Vec size = magnitude(part(column));
      peak.add(Format::kLimitsPairs ? size + swap_lanes<1>(size) : size);
    }
    unit = Format::unit_for(peak.over_all_lanes());
  }
  const Vec inverse_unit = 1 / unit;
  int word = 0;
  for (int column = 0; column < width; column += kLanes, word += kLanes / kPerWord<Format>) {
    const BitsVec codes = Format::encode(part(column), inverse_unit);
    if constexpr (Format::kBits == 8) {
      store_bits8(reinterpret_cast<std::byte*>(words + word), codes);
    } else {
      store_as(words + word, __builtin_convertvector(codes, Bits16Vec));
    }
  }
  for (; word < count; ++word) words[word] = 0;
  return unit[0];
}

}  // namespace
}  // namespace splitcore
