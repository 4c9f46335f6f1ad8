// The vector types, and the operations that the compiler's vector extensions do well on any
// instruction set. Before it includes this file, a set's header may define SPLITCORE_LANES, the
// floats in one vector, and SPLITCORE_REGISTERS, the number of vector registers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#ifndef SPLITCORE_LANES
#define SPLITCORE_LANES 4
#endif
#ifndef SPLITCORE_REGISTERS
#define SPLITCORE_REGISTERS 16
#endif

// SPLITCORE_COMPACT turns off forced inlining and unrolling, so that tests compile faster.
#ifdef SPLITCORE_COMPACT
#define SPLITCORE_INLINE inline
#define SPLITCORE_UNROLL
#else
#define SPLITCORE_INLINE [[gnu::always_inline]] inline
// Unrolls a loop over an array of vectors, so that the array stays in registers.
#define SPLITCORE_UNROLL _Pragma("GCC unroll 32")
#endif

namespace splitcore {
namespace {

constexpr int kLanes = SPLITCORE_LANES;
constexpr int kRegisters = SPLITCORE_REGISTERS;
constexpr float kInfinity = __builtin_inff();

// These are not the intrinsics' types, such as __m256. Those may alias anything, which makes g++ 12
// spill running sums to the stack.
using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bits16Vec = uint16_t __attribute__((vector_size(2 * kLanes)));
using TwoBits16Vec = uint16_t __attribute__((vector_size(4 * kLanes)));
using ByteVec = uint8_t __attribute__((vector_size(kLanes)));
using SixteenBytes = uint8_t __attribute__((vector_size(16)));
using UnalignedVec [[gnu::aligned(4)]] = Vec;

SPLITCORE_INLINE constexpr int smaller(int a, int b) { return a < b ? a : b; }
SPLITCORE_INLINE constexpr int larger(int a, int b) { return a > b ? a : b; }
SPLITCORE_INLINE constexpr int vectors_for(int count) { return (count + kLanes - 1) / kLanes; }
SPLITCORE_INLINE constexpr int rounded_up(int count, int multiple) {
  return (count + multiple - 1) / multiple * multiple;
}

SPLITCORE_INLINE Vec splat(float value) { return value - Vec{}; }
SPLITCORE_INLINE Vec load(const float* from) {
  return *reinterpret_cast<const UnalignedVec*>(from);
}
SPLITCORE_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }

template <class Vector>
SPLITCORE_INLINE Vector load_as(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Vector>
SPLITCORE_INLINE void store_as(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

SPLITCORE_INLINE BitsVec bits_of(Vec value) { return __builtin_bit_cast(BitsVec, value); }
SPLITCORE_INLINE Vec from_bits(BitsVec bits) { return __builtin_bit_cast(Vec, bits); }

SPLITCORE_INLINE Vec to_floats(Vec values) { return values; }
SPLITCORE_INLINE Vec to_floats(IntVec values) { return __builtin_convertvector(values, Vec); }

SPLITCORE_INLINE Vec magnitude(Vec value) { return from_bits(bits_of(value) & 0x7FFFFFFF); }

SPLITCORE_INLINE IntVec lane_indices() {
  IntVec indices{};
  SPLITCORE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Lane i of the result is element source(i) of a and b laid end to end. `source` is a lambda with
// no captures, and is evaluated at compile time.
template <class Vector, class Source>
SPLITCORE_INLINE Vector shuffle(Vector a, Vector b, Source /*source*/) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, Source{}(kLane)...);
  }
  (std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// The first half of `values` if kHalf is 0, and the second if it is 1.
template <int kHalf>
SPLITCORE_INLINE Bits16Vec half_of(TwoBits16Vec values) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(values, values, (kHalf * kLanes + kLane)...);
  }
  (std::make_integer_sequence<int, kLanes>{});
}

// Stores kLanes bfloat16 values, rounded to nearest with ties to even. A NaN stays a NaN.
SPLITCORE_INLINE void store_bfloat16(std::byte* to, Vec value) {
  const BitsVec bits = bits_of(value);
  const BitsVec rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  const IntVec is_nan = __builtin_bit_cast(IntVec, bits & 0x7FFFFFFF) > 0x7F800000;
  store_as(to, __builtin_convertvector(is_nan ? BitsVec{} + 0x7FC0 : rounded, Bits16Vec));
}

}  // namespace
}  // namespace splitcore
