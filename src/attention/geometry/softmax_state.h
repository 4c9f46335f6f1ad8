#pragma once

#include <cmath>
#include <limits>

#include "core/integers.h"

namespace splitcore {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// The state of a row's online softmax over some of its keys: the largest score, and the sum of
// exp(score - max). It goes with an accumulator, the sum of exp(score - max) * v. A NaN score makes
// `sum` NaN, but never `max`.
struct SoftmaxState {
  float max = kMinusInfinity;
  float sum = 0;

  // Rebuilds a state from the lse of a finished row. The state's sum is 1, so the row's output can
  // serve as the accumulator.
  SPLITCORE_HOST_DEVICE static SoftmaxState from_lse(float lse) {
    if (std::isnan(lse)) return {kMinusInfinity, lse};
    return {lse, lse == kMinusInfinity ? 0.0F : 1.0F};
  }

  // The same for a part given to `merge`. flash-attn and Ascend mark a row that saw no key with an
  // lse of plus infinity, so that is an empty part too.
  SPLITCORE_HOST_DEVICE static SoftmaxState of_part(float lse) {
    return from_lse(lse == -kMinusInfinity ? kMinusInfinity : lse);
  }

  SPLITCORE_HOST_DEVICE bool empty() const { return sum == 0; }
  SPLITCORE_HOST_DEVICE float lse() const { return empty() ? kMinusInfinity : max + std::log(sum); }
  // The factor that turns the accumulator into the output.
  SPLITCORE_HOST_DEVICE float normaliser() const { return empty() ? 0 : 1 / sum; }

  // The merged accumulator is `own` times this state's plus `other` times the other state's.
  struct Weights {
    float own;
    float other;
  };

  // Merges `other` into this state, and returns the factors for their accumulators.
  SPLITCORE_HOST_DEVICE Weights merge(SoftmaxState other) {
    const float top = larger(max, other.max);
    // Compare first, because with two empty states the subtraction of infinities would give NaN.
    const auto weight = [top](float value) { return value == top ? 1 : std::exp(value - top); };
    const Weights weights{weight(max), weight(other.max)};
    max = top;
    sum = sum * weights.own + other.sum * weights.other;
    return weights;
  }
};

}  // namespace splitcore
