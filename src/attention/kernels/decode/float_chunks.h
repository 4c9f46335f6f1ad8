// Types that convert a chunk of stored columns to two vectors of floats. Each has:
//
//   Elements            The type that reads one vector in order: see rows/kernels/elements.h.
//   Order               The order that `read` gives: see chunk_order.h.
//   kFactor             A power of two, by which the results of `read` must be multiplied. The
//                       kernels apply it to their sums, which are far fewer.
//   read(from, chunk)   Converts the kChunkColumns elements at `from`.
#pragma once

#include "attention/kernels/decode/chunk_order.h"
#include "rows/kernels/codes.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

template <class OneVector>
struct FloatChunks {
  using Elements = OneVector;
  using Order = InOrder;
  static constexpr float kFactor = 1;

  SPLITCORE_INLINE static void read(const std::byte* from, Vec* chunk) {
    chunk[0] = Elements::read(from);
    chunk[1] = Elements::read(from + bytes_before<Elements>(kLanes));
  }
};

// A bfloat16 is the top half of a float32, so interleaving with zeros converts it.
template <>
struct FloatChunks<BFloat16Elements> {
  using Elements = BFloat16Elements;
  using Order = InterleavedOrder<>;
  static constexpr float kFactor = 1;

  SPLITCORE_INLINE static void read(const std::byte* from, Vec* chunk) {
    BitsVec bits[2];
    interleave(TwoBits16Vec{}, load_as<TwoBits16Vec>(from), bits);
    chunk[0] = from_bits(bits[0]);
    chunk[1] = from_bits(bits[1]);
  }
};

// 8-bit floats are shifted into float16's fields, a whole chunk at a time.
template <class Float8>
requires requires { Float8::kFloat16Factor; }
struct FloatChunks<Float8> {
  using Elements = Float8;
  using Order = InOrder;
  static constexpr float kFactor = Float8::kFloat16Factor;

  SPLITCORE_INLINE static void read(const std::byte* from, Vec* chunk) {
    TwoBits16Vec halves = Float8::to_float16(load_two_int8_as_16(from));
    if constexpr (kLanes == 8) {
      // With AVX2 on Zen 3, converting float16 from a register slows the multiply-adds down, and
      // converting it from memory does not. The empty statement makes the compiler store it.
      asm("" : "+m"(halves));
      const auto* const stored = reinterpret_cast<const std::byte*>(&halves);
      FloatChunks<Float16Elements>::read(stored, chunk);
    } else {
      chunk[0] = from_float16(half_of<0>(halves));
      chunk[1] = from_float16(half_of<1>(halves));
    }
  }
};

}  // namespace
}  // namespace splitcore
