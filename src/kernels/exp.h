#pragma once

#include "kernels/simd/simd.h"

namespace splitcore {
namespace {

// e^x for x <= 0. It is exactly 1 at 0, exactly 0 below -87.7, and NaN for NaN.
SPLITCORE_INLINE Vec exp_nonpositive(Vec x) {
  // Adding this rounds to an integer n, and leaves 2^n's biased exponent in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  const Vec log2_value = maximum(splat(-127), x * 1.44269504F);
  const Vec rounded = log2_value + kRounder;
  const Vec fraction = log2_value - (rounded - kRounder);
  // Minimax for 2^f on [-0.5, 0.5]; the relative error is 9.2e-8.
  Vec power = multiply_add(fraction, splat(0.00132647273F), splat(0.00967151299F));
  power = multiply_add(fraction, power, splat(0.0555073358F));
  power = multiply_add(fraction, power, splat(0.240222424F));
  power = multiply_add(fraction, power, splat(0.693147004F));
  power = multiply_add(fraction, power, splat(1));
  return power * from_bits(bits_of(rounded) << 23);
}

}  // namespace
}  // namespace splitcore
