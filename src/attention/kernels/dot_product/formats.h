// The number formats that dot-product instructions take, two or four to a 32-bit word, and the
// functions that pack floats into them.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// Integer codes of kCodeBits bits: code = round(value / unit) + kZero. The unit is chosen so that
// the largest magnitude is kMost units. With kLimitsPairs, it is chosen so that the largest sum of
// the magnitudes in columns 2i and 2i + 1 is kMost units.
template <int kCodeBits, int kMost, int kZeroCode = 0, bool kPairs = false>
struct IntegerFormat {
  static constexpr int kBits = kCodeBits;
  static constexpr bool kHasUnit = true;
  static constexpr int kZero = kZeroCode;
  static constexpr bool kLimitsPairs = kPairs;

  SPLITCORE_INLINE static Vec unit_for(Vec top) {
    return maximum(splat(__FLT_MIN__), top * (1.0F / kMost));
  }

  // Returns each code in the low bits of its lane. The caller must drop the higher bits.
  // Adding 1.5 * 2^23 rounds a float to an integer, and leaves that integer in the low bits.
  SPLITCORE_INLINE static BitsVec encode(Vec value, Vec inverse_unit) {
    return bits_of(multiply_add(value, inverse_unit, splat(0x1.8p23F + kZero)));
  }
};

struct BFloat16Format {
  static constexpr int kBits = 16;
  static constexpr bool kHasUnit = false;
  static constexpr int kZero = 0;

  // Rounds ties away from zero, which is cheaper than to even. Only the weights are affected,
  // because q, K and V are bfloat16 already.
  SPLITCORE_INLINE static BitsVec encode(Vec value, Vec /*inverse_unit*/) {
    return (bits_of(value) + 0x8000) >> 16;
  }
};

using SignedBytes = IntegerFormat<8, 127>;
using OffsetBytes = IntegerFormat<8, 127, 128>;
using ByteWeights = IntegerFormat<8, 255>;

template <class Format>
constexpr int kPerWord = 32 / Format::kBits;

// Packs several vectors into one: lane j of the result is a word that holds the codes of lane j of
// element(0), element(1) and so on, from the low bits up.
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

// Tracks the greatest of some magnitudes. The result is NaN if any of them is not finite.
class Peak {
 public:
  SPLITCORE_INLINE void add(Vec size) {
    // Compared as integers, magnitudes keep their order, and a NaN is greater than any number.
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

// Packs one row into `count` words, with neighbouring columns in each word, and returns the row's
// unit. vector_at(column) gives the kLanes values from `column` on, with zeros past `width`. The
// words after the last vector are set to zero.
template <class Format, class VectorAt>
SPLITCORE_INLINE float pack_along(int width, const VectorAt& vector_at, uint32_t* words,
                                  int count) {
  Vec unit = splat(1);
  if constexpr (Format::kHasUnit) {
    Peak peak;
    for (int column = 0; column < width; column += kLanes) {
      const Vec size = magnitude(vector_at(column));
      peak.add(Format::kLimitsPairs ? size + swap_lanes<1>(size) : size);
    }
    unit = Format::unit_for(peak.over_all_lanes());
  }
  const Vec inverse_unit = 1 / unit;
  int word = 0;
  for (int column = 0; column < width; column += kLanes, word += kLanes / kPerWord<Format>) {
    const BitsVec codes = Format::encode(vector_at(column), inverse_unit);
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
