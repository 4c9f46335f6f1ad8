// The operations that every instruction set provides, written with the compiler's own vectors. With
// four lanes they run on any CPU. The tests also use them with more lanes, to model other sets.
#pragma once

#include "simd/shuffles.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

SPLITCORE_INLINE void add_product(Vec& sum, Vec a, Vec b) { sum += a * b; }

// Returns b in each lane where either operand is NaN, as x86 does.
SPLITCORE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

// True if any lane is set. Each lane of `mask` must be 0 or all ones, as a comparison leaves it.
SPLITCORE_INLINE bool any(IntVec mask) {
  int32_t all = 0;
  for (int lane = 0; lane < kLanes; ++lane) all |= mask[lane];
  return all != 0;
}

// Lane i of the result is lane from[i] of `value`. Each index must be below kLanes.
SPLITCORE_INLINE Vec permute(Vec value, IntVec from) {
  Vec result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = value[from[lane]];
  return result;
}

// Lane i of the result is table[index[i] & 7].
SPLITCORE_INLINE Vec look_up(const float (&table)[8], BitsVec index) {
  Vec result{};
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = table[index[lane] & 7];
  return result;
}

// Each load below reads kLanes elements at any alignment, and puts one in each lane. The `bits`
// loads extend them with zeros, and the `int8` loads with the sign.

SPLITCORE_INLINE BitsVec load_bits16(const std::byte* from) {
  return __builtin_convertvector(load_as<Bits16Vec>(from), BitsVec);
}

SPLITCORE_INLINE BitsVec load_bits8(const std::byte* from) {
  return __builtin_convertvector(load_as<ByteVec>(from), BitsVec);
}

// Stores the low byte of each lane.
SPLITCORE_INLINE void store_bits8(std::byte* to, BitsVec value) {
  store_as(to, __builtin_convertvector(value, ByteVec));
}

SPLITCORE_INLINE IntVec load_int8(const std::byte* from) {
  return __builtin_bit_cast(IntVec, load_bits8(from) << 24) >> 24;
}

SPLITCORE_INLINE Bits16Vec load_int8_as_16(const std::byte* from) {
  return __builtin_convertvector(load_int8(from), Bits16Vec);
}

// Loads 2 * kLanes signed bytes, and extends each to 16 bits.
SPLITCORE_INLINE TwoBits16Vec load_two_int8_as_16(const std::byte* from) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load_as<Bytes>(from), TwoBits16Vec);
}

SPLITCORE_INLINE Vec load_bfloat16(const std::byte* from) {
  return from_bits(load_bits16(from) << 16);
}

// float32's exponent bias minus float16's, shifted to float32's exponent field.
constexpr uint32_t kFloat16Rebias = (127 - 15) << 23;

SPLITCORE_INLINE Vec from_float16(Bits16Vec halves) {
  const auto half = __builtin_convertvector(halves, BitsVec);
  const BitsVec exponent = half & 0x7C00;
  const BitsVec normal = ((half & 0x7FFF) << 13) + kFloat16Rebias;
  // A subnormal is read as if it had the smallest normal exponent. That adds an implicit leading
  // one, worth 2^-14, which is then subtracted.
  const BitsVec subnormal = bits_of(from_bits(normal + (1 << 23)) - 0x1p-14F);
  const BitsVec finite = exponent == 0 ? subnormal : normal;
  const BitsVec unsigned_bits = exponent == 0x7C00 ? normal + kFloat16Rebias : finite;
  return from_bits(unsigned_bits | (half & 0x8000) << 16);
}

// Stores kLanes float16 values, rounded to nearest with ties to even.
SPLITCORE_INLINE void store_float16(std::byte* to, Vec value) {
  const BitsVec bits = bits_of(value) & 0x7FFFFFFF;
  const Vec size = from_bits(bits);
  const BitsVec normal = (bits - kFloat16Rebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
  // Floats just above 0.5 are spaced like float16's subnormals, so adding 0.5 does the rounding.
  const BitsVec subnormal = bits_of(size + 0.5F) - bits_of(splat(0.5F));
  const BitsVec finite = size < 0x1p-14F ? subnormal : normal;
  const BitsVec special = size >= 0x1p16F ? BitsVec{} + 0x7C00 : BitsVec{} + 0x7E00;
  const BitsVec unsigned_bits = size < 0x1p16F ? finite : special;
  store_as(to,
           __builtin_convertvector(unsigned_bits | ((bits_of(value) >> 16) & 0x8000), Bits16Vec));
}

}  // namespace
}  // namespace splitcore
