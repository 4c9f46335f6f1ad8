// Vector approximations of 2^x and tanh.
#pragma once

#include "simd/simd.h"

namespace splitcore {
namespace {

constexpr float kLog2E = 1.44269504F;
// Adding this to a float rounds it to an integer n, and leaves n + 127 in the low bits of the sum.
// That is the biased exponent of 2^n.
constexpr float kRounder = 0x1.8p23F + 127;

// Whether the set has AVX-512's `fraction_of` and `times_power_of_two`.
#define SPLITCORE_HAS_SCALING (SPLITCORE_LANES == 16)

// Minimax polynomials for 2^f, highest power first. The relative error of kExact is 9.4e-8. That of
// kRough is 2.9e-6, which is enough for a result that will be rounded to bfloat16.
struct Exp2Terms {
#if SPLITCORE_HAS_SCALING  // 0 <= f < 1
  static constexpr float kExact[] = {0.00186713017F, 0.00901702978F, 0.0557999127F,
                                     0.240164444F,   0.693151295F,   1};
  static constexpr float kRough[] = {0.0134266857F, 0.0522424728F, 0.241280213F, 0.693044841F, 1};
#else  // |f| <= 1/2
  static constexpr float kExact[] = {0.00132647273F, 0.00967151299F, 0.0555073358F,
                                     0.240222424F,   0.693147004F,   1};
  static constexpr float kRough[] = {0.00958285294F, 0.0559064262F, 0.240240991F, 0.693124175F, 1};
#endif
};

// Replaces each x by 2^x, and assumes that this does not overflow. The result is exact for a whole
// number, NaN for NaN, and 0 for minus infinity. A result too small for a normal float may be 0. It
// is computed as 2^n * 2^f, where n is a whole number and `terms` is one of the polynomials above.
//
// One vector's operations form a chain of some 40 cycles, so kCount vectors are interleaved.
template <int kCount, int kTerms>
SPLITCORE_INLINE void exp2(Vec (&x)[kCount], const float (&terms)[kTerms]) {
  Vec fraction[kCount];
  Vec series[kCount];
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) {
#if SPLITCORE_HAS_SCALING
    fraction[i] = fraction_of(x[i]);
#else
    const Vec clamped = maximum(splat(-127), x[i]);
    x[i] = clamped + kRounder;
    fraction[i] = clamped - (x[i] - kRounder);
#endif
    series[i] = splat(terms[0]);
  }
  SPLITCORE_UNROLL
  for (int term = 1; term < kTerms; ++term) {
    SPLITCORE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      series[i] = multiply_add(fraction[i], series[i], splat(terms[term]));
    }
  }
  SPLITCORE_UNROLL
  for (int i = 0; i < kCount; ++i) {
#if SPLITCORE_HAS_SCALING
    x[i] = times_power_of_two(series[i], x[i]);
#else
    x[i] = series[i] * from_bits(bits_of(x[i]) << 23);
#endif
  }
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
