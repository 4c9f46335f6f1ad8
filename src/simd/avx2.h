// The vector operations on AVX2 with FMA and F16C. portable.h and shuffles.h describe those that
// every instruction set has.
#pragma once

#include <immintrin.h>

#define SPLITCORE_LANES 8
#include "simd/x86.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

SPLITCORE_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }

SPLITCORE_INLINE bool any(IntVec mask) {
  return _mm256_movemask_ps(__builtin_bit_cast(Vec, mask)) != 0;
}

template <int kDistance>
SPLITCORE_INLINE Vec swap_lanes(Vec value) {
  if constexpr (kDistance == 4) return _mm256_permute2f128_ps(value, value, 1);
  return _mm256_permute_ps(value, kDistance == 2 ? 0x4E : 0xB1);
}

SPLITCORE_INLINE Vec permute(Vec value, IntVec from) {
  return _mm256_permutevar8x32_ps(value, __builtin_bit_cast(__m256i, from));
}

SPLITCORE_INLINE Vec look_up(const float (&table)[8], BitsVec index) {
  return permute(load(table), __builtin_bit_cast(IntVec, index));
}

SPLITCORE_INLINE void transpose(Vec (&rows)[kLanes]) {
  Vec quads[kLanes];
  SPLITCORE_UNROLL
  for (int i = 0; i < kLanes; i += 4) {
    const Vec low01 = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    const Vec high01 = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    const Vec low23 = _mm256_unpacklo_ps(rows[i + 2], rows[i + 3]);
    const Vec high23 = _mm256_unpackhi_ps(rows[i + 2], rows[i + 3]);
    quads[i] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[i + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
    quads[i + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[i + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
  }
  SPLITCORE_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}

template <int kShared = 1, int kCount = kLanes>
SPLITCORE_INLINE Vec sum_each(const Vec* vectors) {
  if constexpr (kCount == kShared) {
    return *vectors;
  } else {
    const Vec a = sum_each<kShared, kCount / 2>(vectors);
    const Vec b = sum_each<kShared, kCount / 2>(vectors + kCount / 2 / kShared);
    if constexpr (kCount == 2) return _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    if constexpr (kCount == 4) return _mm256_blend_ps(a, b, 0xCC) + _mm256_shuffle_ps(a, b, 0x4E);
    return _mm256_blend_ps(a, b, 0xF0) + _mm256_permute2f128_ps(a, b, 0x21);
  }
}

SPLITCORE_INLINE BitsVec load_bits8(const std::byte* from) {
  return __builtin_bit_cast(BitsVec, _mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

SPLITCORE_INLINE IntVec load_int8(const std::byte* from) {
  return __builtin_bit_cast(IntVec, _mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}

SPLITCORE_INLINE Bits16Vec load_int8_as_16(const std::byte* from) {
  return __builtin_bit_cast(Bits16Vec, _mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}

SPLITCORE_INLINE TwoBits16Vec load_two_int8_as_16(const std::byte* from) {
  return __builtin_bit_cast(TwoBits16Vec, _mm256_cvtepi8_epi16(load_as<__m128i>(from)));
}

// Loads a quarter of a vector into all four quarters.
SPLITCORE_INLINE BitsVec load_four_times(const std::byte* from) {
  return __builtin_bit_cast(BitsVec, _mm256_set1_epi64x(load_as<int64_t>(from)));
}

// Replaces each byte of `indices`, which must be below 16, by that entry of `table`.
SPLITCORE_INLINE BitsVec look_up_bytes(SixteenBytes table, BitsVec indices) {
  const __m256i twice = _mm256_broadcastsi128_si256(__builtin_bit_cast(__m128i, table));
  return __builtin_bit_cast(BitsVec, _mm256_shuffle_epi8(twice, raw(indices)));
}

// Rounds to nearest, with ties to even. A NaN, or a value out of range, gives INT32_MIN.
SPLITCORE_INLINE IntVec round_to_int32(Vec value) {
  return __builtin_bit_cast(IntVec, _mm256_cvtps_epi32(value));
}

// Rounds as round_to_int32 does, and saturates to 16 bits. The lanes of `low` come first.
SPLITCORE_INLINE TwoBits16Vec round_to_int16(Vec low, Vec high) {
  const __m256i interleaved = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
  return __builtin_bit_cast(TwoBits16Vec, _mm256_permute4x64_epi64(interleaved, 0xD8));
}

// A broadcast load fills both halves of the register at no further cost. One byte shuffle then puts
// each value in the top of its lane, with no shift.
SPLITCORE_INLINE Vec load_bfloat16(const std::byte* from) {
  const __m256i to_high_halves = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706,
                                                   -1, 0x0908, -1, 0x0B0A, -1, 0x0D0C, -1, 0x0F0E);
  const __m256i twice = _mm256_broadcastsi128_si256(load_as<__m128i>(from));
  return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, to_high_halves));
}

SPLITCORE_INLINE Vec from_float16(Bits16Vec halves) {
  return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, halves));
}

SPLITCORE_INLINE void store_float16(std::byte* to, Vec value) {
  store_as(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

SPLITCORE_INLINE void store_bits8(std::byte* to, BitsVec value) {
  const __m256i low_bytes =
      _mm256_shuffle_epi8(__builtin_bit_cast(__m256i, value), _mm256_set1_epi32(0x0C080400));
  _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes),
                                         _mm256_extracti128_si256(low_bytes, 1)));
}

// A non-temporal store, which bypasses the cache. `to` must be aligned to a whole vector.
SPLITCORE_INLINE void stream(std::byte* to, BitsVec value) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __builtin_bit_cast(__m256i, value));
}

}  // namespace
}  // namespace splitcore
