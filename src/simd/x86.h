// The operations that are written the same way for AVX2 and AVX-512.
//
// Most of those that add to a sum are inline assembly, which keeps each sum in its own register.
// With intrinsics, g++ 12 moves the sums of an unrolled loop between registers, or reorders the
// additions into a tree and spills it. The assembly works on a copy of the sum, because g++ 12
// keeps a whole array of sums on the stack if one of its elements is an operand.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace splitcore {
namespace {

// A vector as the type that the integer intrinsics take.
#if SPLITCORE_LANES == 16
SPLITCORE_INLINE __m512i raw(auto vector) { return __builtin_bit_cast(__m512i, vector); }
#else
SPLITCORE_INLINE __m256i raw(auto vector) { return __builtin_bit_cast(__m256i, vector); }
#endif

SPLITCORE_INLINE void add_product(Vec& sum, Vec a, Vec b) {
  auto copy = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(copy) : "v"(a), "v"(b));
  sum = copy;
}

// Each lane of a and b holds two signed 16-bit integers. Returns their dot products.
SPLITCORE_INLINE IntVec int16_dots(BitsVec a, BitsVec b) {
#if SPLITCORE_LANES == 16
  return __builtin_bit_cast(IntVec, _mm512_madd_epi16(raw(a), raw(b)));
#else
  return __builtin_bit_cast(IntVec, _mm256_madd_epi16(raw(a), raw(b)));
#endif
}

// In the add_*_dots functions, each 32-bit lane of a and b holds two or four elements. Their dot
// product is added to the same lane of `sums`.

// Each lane holds two signed 16-bit integers.
SPLITCORE_INLINE void add_int16_dots(IntVec& sums, BitsVec a, BitsVec b) {
  auto copy = sums;
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(copy) : "v"(a), "v"(b));
#else
  IntVec dots;
  asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+v"(copy), "=v"(dots) : "v"(a), "v"(b));
#endif
  sums = copy;
}

// Each lane holds four signed bytes in a, and four unsigned bytes in b. Without VNNI, neighbouring
// products are first added in pairs, and each pair's sum saturates at 16 bits.
#ifdef __AVX512VNNI__
SPLITCORE_INLINE void add_mixed_byte_dots(IntVec& sums, BitsVec a, BitsVec b) {
  sums = __builtin_bit_cast(IntVec, _mm512_dpbusd_epi32(raw(sums), raw(b), raw(a)));
}
#else
SPLITCORE_INLINE void add_mixed_byte_dots(IntVec& sums, BitsVec a, BitsVec b) {
  IntVec dots;
  auto copy = sums;
  asm("vpmaddubsw %2, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+v"(copy), "=&v"(dots)
      : "vm"(a), "v"(b), "v"(TwoBits16Vec{} + 1));
  sums = copy;
}
#endif

#ifdef __AVX512BF16__
// Each lane holds two bfloat16 values. Subnormals count as zero.
SPLITCORE_INLINE void add_bfloat16_dots(Vec& sums, BitsVec a, BitsVec b) {
  sums = _mm512_dpbf16_ps(sums, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
}
#endif

// Byte i of the result is bytes[from[i]]. Each index must be below 16.
SPLITCORE_INLINE SixteenBytes shuffle_bytes(SixteenBytes bytes, SixteenBytes from) {
  return __builtin_bit_cast(SixteenBytes, _mm_shuffle_epi8(__builtin_bit_cast(__m128i, bytes),
                                                           __builtin_bit_cast(__m128i, from)));
}

// Orders all earlier `stream` stores before any later store.
SPLITCORE_INLINE void fence_streams() { _mm_sfence(); }

}  // namespace
}  // namespace splitcore
