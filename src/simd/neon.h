// The vector operations on Arm's NEON, with the dot-product and bfloat16 extensions if the compiler
// flags enable them. portable.h and x86.h describe the operations.
#pragma once

#include <arm_neon.h>

#define SPLITCORE_LANES 4
#define SPLITCORE_REGISTERS 32
#include "simd/shuffles.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE uint8x16_t raw(auto vector) { return __builtin_bit_cast(uint8x16_t, vector); }

SPLITCORE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

SPLITCORE_INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = vfmaq_f32(sum, a, b); }

// The result must be b if either operand is NaN, which neither fmax nor fmaxnm gives.
SPLITCORE_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

SPLITCORE_INLINE bool any(IntVec mask) { return vminvq_s32(mask) < 0; }

// Turns each lane's index of a float into the indices of its four bytes, for a table look-up.
SPLITCORE_INLINE uint8x16_t float_bytes(BitsVec index) {
  return raw(index * 0x04040404 + 0x03020100);
}

SPLITCORE_INLINE Vec permute(Vec value, IntVec from) {
  return vreinterpretq_f32_u8(vqtbl1q_u8(raw(value), float_bytes(vreinterpretq_u32_s32(from))));
}

SPLITCORE_INLINE Vec look_up(const float (&table)[8], BitsVec index) {
  return vreinterpretq_f32_u8(
      vqtbl2q_u8({raw(load(table)), raw(load(table + kLanes))}, float_bytes(index & 7)));
}

SPLITCORE_INLINE uint8x8_t load_four_bytes(const std::byte* from) {
  return vreinterpret_u8_u32(vdup_n_u32(load_as<uint32_t>(from)));
}

SPLITCORE_INLINE BitsVec load_bits8(const std::byte* from) {
  return vmovl_u16(vget_low_u16(vmovl_u8(load_four_bytes(from))));
}

SPLITCORE_INLINE Bits16Vec load_int8_as_16(const std::byte* from) {
  return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four_bytes(from)))));
}

SPLITCORE_INLINE TwoBits16Vec load_two_int8_as_16(const std::byte* from) {
  return vreinterpretq_u16_s16(vmovl_s8(load_as<int8x8_t>(from)));
}

SPLITCORE_INLINE IntVec load_int8(const std::byte* from) {
  return vmovl_s16(vreinterpret_s16_u16(load_int8_as_16(from)));
}

SPLITCORE_INLINE Vec load_bfloat16(const std::byte* from) {
  return from_bits(vshll_n_u16(load_as<uint16x4_t>(from), 16));
}

SPLITCORE_INLINE Vec from_float16(Bits16Vec halves) {
  return vcvt_f32_f16(vreinterpret_f16_u16(halves));
}

SPLITCORE_INLINE void store_float16(std::byte* to, Vec value) { store_as(to, vcvt_f16_f32(value)); }

SPLITCORE_INLINE void store_bits8(std::byte* to, BitsVec value) {
  const uint16x4_t halves = vmovn_u32(value);
  store_as(to, vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(halves, halves))), 0));
}

SPLITCORE_INLINE SixteenBytes shuffle_bytes(SixteenBytes bytes, SixteenBytes from) {
  return vqtbl1q_u8(bytes, from);
}

// In the add_*_dots functions, each 32-bit lane of a and b holds four bytes or two bfloat16 values.
// Their dot product is added to the same lane of `sums`.

#ifdef __ARM_FEATURE_DOTPROD
SPLITCORE_INLINE void add_signed_byte_dots(IntVec& sums, BitsVec a, BitsVec b) {
  sums = vdotq_s32(sums, vreinterpretq_s8_u32(a), vreinterpretq_s8_u32(b));
}

SPLITCORE_INLINE void add_unsigned_byte_dots(IntVec& sums, BitsVec a, BitsVec b) {
  sums = vreinterpretq_s32_u32(vdotq_u32(vreinterpretq_u32_s32(sums), raw(a), raw(b)));
}
#endif

#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
SPLITCORE_INLINE void add_bfloat16_dots(Vec& sums, BitsVec a, BitsVec b) {
  sums = vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
}
#endif

}  // namespace
}  // namespace splitcore
