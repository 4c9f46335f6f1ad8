// The compiler's own vectors: four lanes for any CPU, or more as a model of a wider set.
#pragma once

#include "simd/shuffles.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

SPLITCORE_INLINE void add_product(Vec& sum, Vec a, Vec b) { sum += a * b; }

// Gives b if either is NaN.
SPLITCORE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

SPLITCORE_INLINE bool any(IntVec mask) {
  int32_t all = 0;
  for (int lane = 0; lane < kLanes; ++lane) all |= mask[lane];
  return all != 0;
}

// Lane i takes lane from[i].
SPLITCORE_INLINE Vec permute(Vec value, IntVec from) {
  Vec result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value[from[lane]];
  return result;
}

// By the low three bits of each index.
SPLITCORE_INLINE Vec look_up(const float (&table)[8], BitsVec index) {
  Vec result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = table[index[lane] & 7];
  return result;
}

SPLITCORE_INLINE BitsVec load_bits16(const std::byte* from) {
  return __builtin_convertvector(load_as<Bits16Vec>(from), BitsVec);
}

SPLITCORE_INLINE BitsVec load_bits8(const std::byte* from) {
  return __builtin_convertvector(load_as<ByteVec>(from), BitsVec);
}

// The low byte of each lane.
SPLITCORE_INLINE void store_bits8(std::byte* to, BitsVec value) {
  store_as(to, __builtin_convertvector(value, ByteVec));
}

SPLITCORE_INLINE IntVec load_int8(const std::byte* from) {
  return __builtin_bit_cast(IntVec, load_bits8(from) << 24) >> 24;
}

// Sign-extended.
SPLITCORE_INLINE Bits16Vec load_int8_as_16(const std::byte* from) {
  return __builtin_convertvector(load_int8(from), Bits16Vec);
}

SPLITCORE_INLINE Vec load_bfloat16(const std::byte* from) {
  return from_bits(load_bits16(from) << 16);
}

// float32's exponent bias less float16's, in place.
constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

SPLITCORE_INLINE Vec from_float16(Bits16Vec halves) {
  const auto half = __builtin_convertvector(halves, BitsVec);
  const BitsVec exponent = half & 0x7C00;
  const BitsVec normal = ((half & 0x7FFF) << 13) + kFloat16Rebias;
  // A subnormal is read with the smallest normal exponent, less the leading one that implies.
  const BitsVec subnormal = bits_of(from_bits(normal + (1 << 23)) - 0x1p-14F);
  const BitsVec finite = exponent == 0 ? subnormal : normal;
  const BitsVec unsigned_bits = exponent == 0x7C00 ? normal + kFloat16Rebias : finite;
  return from_bits(unsigned_bits | (half & 0x8000) << 16);
}

SPLITCORE_INLINE void store_float16(std::byte* to, Vec value) {
  const BitsVec bits = bits_of(value) & 0x7FFFFFFF;
  const Vec size = from_bits(bits);
  const BitsVec normal = (bits - kFloat16Rebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // The last place of 0.5 is a subnormal's, so the addition does the rounding.
  const BitsVec subnormal = bits_of(size + 0.5F) - bits_of(splat(0.5F));
  const BitsVec finite = size < 0x1p-14F ? subnormal : normal;
  const BitsVec special = size >= 0x1p16F ? BitsVec{} + 0x7C00 : BitsVec{} + 0x7E00;
  const BitsVec unsigned_bits = size < 0x1p16F ? finite : special;
  store_as(to,
           __builtin_convertvector(unsigned_bits | ((bits_of(value) >> 16) & 0x8000), Bits16Vec));
}

}  // namespace
}  // namespace splitcore
