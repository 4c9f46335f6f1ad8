#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

// The largest power of two that does not exceed the magnitude of `value`. For 0 and for subnormals,
// it is the smallest normal float.
SPLITCORE_INLINE float power_of_two_in(float value) {
  constexpr uint32_t kExponentBits = 0x7F800000;
  return maximum(from_bits(bits_of(splat(value)) & kExponentBits), splat(__FLT_MIN__))[0];
}

// The softmax scale as the product of two factors, for queries that must stay exact in bfloat16.
//
// The queries take the scale's power of two, which changes no mantissa, and the scores take the
// rest. So a dot product overflows only if the score does.
struct SplitScale {
  SPLITCORE_INLINE explicit SplitScale(float scale)
      : of_queries(power_of_two_in(scale)), of_scores(scale / of_queries) {}

  float of_queries;
  float of_scores;
};

}  // namespace
}  // namespace splitcore
