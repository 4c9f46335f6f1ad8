#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

constexpr float kLog2E = 1.44269504F;
// Adding this rounds to an integer n, and leaves 2^n's biased exponent in the low bits.
constexpr float kRounder = 0x1.8p23F + 127;

// e^x in place, for x <= 0. It is exactly 1 at 0, exactly 0 below -87.7, and NaN for NaN.
// One vector is a chain of some 45 cycles, so several go through each step together.
template <int kCount>
SPLITCORE_INLINE void exp_nonpositive(Vec (&x)[kCount]) {
  // Minimax for 2^f on [-0.5, 0.5], highest power first; the relative error is 9.2e-8.
  constexpr float kLeading = 0.00132647273F;
  constexpr float kTerms[] = {0.00967151299F, 0.0555073358F, 0.240222424F, 0.693147004F, 1};

  Vec rounded[kCount];
  Vec fraction[kCount];
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = maximum(splat(-127), x[i] * kLog2E);
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) rounded[i] = x[i] + kRounder;
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) fraction[i] = x[i] - (rounded[i] - kRounder);
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = splat(kLeading);
  SPLITCORE_UNROLL
  for (const float term : kTerms) {
    SPLITCORE_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = multiply_add(fraction[i], x[i], splat(term));
  }
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] *= from_bits(bits_of(rounded[i]) << 23);
}

// From m = e^(-2|x|) - 1, which keeps the relative accuracy near 0 that a large cap needs.
SPLITCORE_INLINE Vec tanh(Vec x) {
  // Minimax for (2^f - 1) / f on [-0.5, 0.5]; the relative error is 1.1e-8.
  constexpr float kLeading = 0.000154035122F;
  constexpr float kTerms[] = {0.00133907353F, 0.00961823761F, 0.0555035733F, 0.240226492F,
                              0.693147182F};
  const Vec log2_value = maximum(splat(-64), magnitude(x) * (-2 * kLog2E));
  const Vec rounded = log2_value + kRounder;
  const Vec fraction = log2_value - (rounded - kRounder);
  const Vec power = from_bits(bits_of(rounded) << 23);
  Vec series = splat(kLeading);
  SPLITCORE_UNROLL
  for (const float term : kTerms) series = multiply_add(fraction, series, splat(term));
  const Vec m = multiply_add(series, fraction * power, power - 1);
  return from_bits(bits_of(magnitude(m / (m + 2))) | (bits_of(x) & 0x80000000));
}

}  // namespace
}  // namespace splitcore
