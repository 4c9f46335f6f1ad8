// The vector operations on AVX-512 F, BW, DQ and VL. portable.h and avx2.h describe them.
#pragma once

// g++ 12 warns that the deliberately undefined operands in its own intrinsics are uninitialised.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define SPLITCORE_LANES 16
#define SPLITCORE_REGISTERS 32
#include "simd/shuffles.h"
#include "simd/x86.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

SPLITCORE_INLINE Vec maximum(Vec a, Vec b) { return _mm512_max_ps(a, b); }

// Returns x - floor(x), or 0 for an infinity.
SPLITCORE_INLINE Vec fraction_of(Vec x) {
  return _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}

// Returns value * 2^floor(exponent).
SPLITCORE_INLINE Vec times_power_of_two(Vec value, Vec exponent) {
  return _mm512_scalef_ps(value, exponent);
}

SPLITCORE_INLINE bool any(IntVec mask) { return _mm512_movepi32_mask(raw(mask)) != 0; }

SPLITCORE_INLINE Vec permute(Vec value, IntVec from) {
  return _mm512_permutexvar_ps(raw(from), value);
}

SPLITCORE_INLINE Vec look_up(const float (&table)[8], BitsVec index) {
  return _mm512_permutexvar_ps(raw(index), _mm512_broadcast_f32x8(_mm256_loadu_ps(table)));
}

SPLITCORE_INLINE BitsVec load_bits8(const std::byte* from) {
  return __builtin_bit_cast(BitsVec, _mm512_cvtepu8_epi32(load_as<__m128i>(from)));
}

SPLITCORE_INLINE IntVec load_int8(const std::byte* from) {
  return __builtin_bit_cast(IntVec, _mm512_cvtepi8_epi32(load_as<__m128i>(from)));
}

SPLITCORE_INLINE Bits16Vec load_int8_as_16(const std::byte* from) {
  return __builtin_bit_cast(Bits16Vec, _mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}

SPLITCORE_INLINE Vec load_bfloat16(const std::byte* from) {
  return from_bits(__builtin_bit_cast(BitsVec, _mm512_cvtepu16_epi32(load_as<__m256i>(from)))
                   << 16);
}

SPLITCORE_INLINE Vec from_float16(Bits16Vec halves) {
  return _mm512_cvtph_ps(__builtin_bit_cast(__m256i, halves));
}

SPLITCORE_INLINE void store_float16(std::byte* to, Vec value) {
  store_as(to, _mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT));
}

SPLITCORE_INLINE void store_bits8(std::byte* to, BitsVec value) {
  store_as(to, _mm512_cvtepi32_epi8(raw(value)));
}

SPLITCORE_INLINE TwoBits16Vec load_two_int8_as_16(const std::byte* from) {
  return __builtin_bit_cast(TwoBits16Vec, _mm512_cvtepi8_epi16(load_as<__m256i>(from)));
}

// Loads 2 * kLanes bytes, and extends each to 16 bits with zeros.
SPLITCORE_INLINE TwoBits16Vec load_two_bits8_as_16(const std::byte* from) {
  return __builtin_bit_cast(TwoBits16Vec, _mm512_cvtepu8_epi16(load_as<__m256i>(from)));
}

SPLITCORE_INLINE BitsVec load_four_times(const std::byte* from) {
  return __builtin_bit_cast(BitsVec, _mm512_broadcast_i32x4(load_as<__m128i>(from)));
}

SPLITCORE_INLINE BitsVec look_up_bytes(SixteenBytes table, BitsVec indices) {
  const __m512i four_times = _mm512_broadcast_i32x4(__builtin_bit_cast(__m128i, table));
  return __builtin_bit_cast(BitsVec, _mm512_shuffle_epi8(four_times, raw(indices)));
}

// Replaces each of `indices` by the entry of `table` that its low five bits choose.
SPLITCORE_INLINE TwoBits16Vec look_up_32_words(TwoBits16Vec table, TwoBits16Vec indices) {
  return __builtin_bit_cast(TwoBits16Vec, _mm512_permutexvar_epi16(raw(indices), raw(table)));
}

#ifdef __AVX512VBMI__
// Replaces each byte of `indices` by the byte of a table that its low seven bits choose.
SPLITCORE_INLINE BitsVec look_up_128_bytes(BitsVec first_half, BitsVec second_half,
                                           BitsVec indices) {
  return __builtin_bit_cast(
      BitsVec, _mm512_permutex2var_epi8(raw(first_half), raw(indices), raw(second_half)));
}
#endif

SPLITCORE_INLINE IntVec round_to_int32(Vec value) {
  return __builtin_bit_cast(IntVec, _mm512_cvtps_epi32(value));
}

SPLITCORE_INLINE TwoBits16Vec round_to_int16(Vec low, Vec high) {
  const __m512i interleaved = _mm512_packs_epi32(_mm512_cvtps_epi32(low), _mm512_cvtps_epi32(high));
  return __builtin_bit_cast(
      TwoBits16Vec,
      _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), interleaved));
}

SPLITCORE_INLINE void stream(std::byte* to, BitsVec value) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), raw(value));
}

}  // namespace
}  // namespace splitcore
