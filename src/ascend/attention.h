// Attention with the options that only Ascend's operators have. It runs on the CPU alone.
#pragma once

#include <optional>

#include "attention/attention.h"

namespace splitcore::ascend {

struct Options {
  // Multiplies the bias. Minus infinity still hides its key.
  float bias_scale = 1;
  // Further outputs, float32 and shaped like lse: each row's largest score, and its sum of
  // exp(score - largest). A row that sees no key gets minus infinity and 0.
  std::optional<MutableTensorView> row_max = {};
  std::optional<MutableTensorView> row_sum = {};
  // Both or neither, float32 [q_heads, v's width]. With them `out` is int8, and gets
  // result * scale + offset, rounded to even and saturated. NaN becomes 0.
  std::optional<TensorView> out_scale = {};
  std::optional<TensorView> out_offset = {};
  // With this, each weight exp(score - row maximum) is multiplied by it and rounded to int8 before
  // it multiplies v. The denominator is left as it is. The call then takes a first pass over the
  // keys to find the maxima, and needs `row_max` to hold them.
  std::optional<float> weight_scale = {};
};

void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options,
               const Options& ascend_options);

}  // namespace splitcore::ascend
