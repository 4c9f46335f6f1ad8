// What AVX2 and AVX-512 spell alike. Assembly also keeps each sum in its own register, where
// g++ 12 would let those of an unrolled loop wander, or reorder them into a tree and spill it.
#pragma once

#include <immintrin.h>

#include "simd/vector.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE void add_product(Vec& sum, Vec a, Vec b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Asks that a value with several uses be loaded once, or the load ports would set the pace.
template <class Vector>
SPLITCORE_INLINE Vector in_register(Vector value) {
  asm("" : "+v"(value));
  return value;
}

// Each lane of `sums` gains the dot product of that lane's elements in a and in b.

// Two signed 16-bit integers.
SPLITCORE_INLINE void add_int16_dots(IntVec& sums, BitsVec a, BitsVec b) {
#ifdef __AVX512VNNI__
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
  IntVec dots;
  asm("vpmaddwd %2, %3, %1; vpaddd %1, %0, %0" : "+v"(sums), "=v"(dots) : "vm"(a), "v"(b));
#endif
}

// Four signed bytes in a, and four unsigned ones in b. Without VNNI, each half's two products
// saturate at 16 bits.
#ifdef __AVX512VNNI__
constexpr bool kByteDotsSaturate = false;
SPLITCORE_INLINE void add_mixed_byte_dots(IntVec& sums, BitsVec a, BitsVec b) {
  asm("vpdpbusd %1, %2, %0" : "+v"(sums) : "v"(a), "v"(b));
}
#else
constexpr bool kByteDotsSaturate = true;
SPLITCORE_INLINE void add_mixed_byte_dots(IntVec& sums, BitsVec a, BitsVec b) {
  IntVec dots;
  asm("vpmaddubsw %2, %3, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(dots)
      : "vm"(a), "v"(b), "v"(TwoBits16Vec{} + 1));
}
#endif

#ifdef __AVX512BF16__
// Two bfloat16 values. Subnormals count as zero.
SPLITCORE_INLINE void add_bfloat16_dots(Vec& sums, BitsVec a, BitsVec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
}
#endif

SPLITCORE_INLINE SixteenBytes shuffle_bytes(SixteenBytes bytes, SixteenBytes from) {
  return __builtin_bit_cast(SixteenBytes, _mm_shuffle_epi8(__builtin_bit_cast(__m128i, bytes),
                                                           __builtin_bit_cast(__m128i, from)));
}

// Orders the stores of `stream` before all later ones.
SPLITCORE_INLINE void fence_streams() { _mm_sfence(); }

}  // namespace
}  // namespace splitcore
