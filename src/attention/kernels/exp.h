// Vector approximations of e^x and tanh.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

constexpr float kLog2E = 1.44269504F;
// Adding this to a float rounds it to an integer n, and leaves n + 127 in the low bits of the sum.
// That is the biased exponent of 2^n.
constexpr float kRounder = 0x1.8p23F + 127;

// Replaces each x by e^x, and assumes that x <= 0. The result is exactly 1 at 0, exactly 0 below
// -87.7, and NaN for NaN. It is computed as 2^n * 2^f, where n is an integer and |f| <= 0.5.
//
// One vector's operations form a chain of some 45 cycles, so kCount vectors are interleaved.
template <int kCount>
SPLITCORE_INLINE void exp_nonpositive(Vec (&x)[kCount]) {
  // The minimax polynomial for 2^f, highest power first. Its relative error is 9.2e-8.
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

// Computes tanh |x| as -m / (m + 2), where m = e^(-2|x|) - 1, and then restores the sign. Finding m
// directly keeps the relative error small near 0, where a large soft cap puts most arguments.
SPLITCORE_INLINE Vec tanh(Vec x) {
  // The minimax polynomial for (2^f - 1) / f on [-0.5, 0.5]. Its relative error is 1.1e-8.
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
