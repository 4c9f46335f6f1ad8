#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// The softmax scale as the product of two factors, for queries that must stay exact in bfloat16.
//
// The queries take the scale's power of two, which changes no mantissa, and the scores take the
// rest. So a dot product overflows only if the score does.
struct SplitScale {
  static constexpr uint32_t kExponentBits = 0x7F800000;

  // A scale of 0 has no power of two, and gets that of the smallest normal float.
  SPLITCORE_INLINE explicit SplitScale(float scale)
      : of_queries(
            maximum(from_bits(bits_of(splat(scale)) & kExponentBits), splat(__FLT_MIN__))[0]),
        of_scores(scale / of_queries) {}

  float of_queries;
  float of_scores;
};

}  // namespace
}  // namespace splitcore
