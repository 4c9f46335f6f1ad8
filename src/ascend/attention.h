// Attention with the options that only Ascend's operators have. It runs only on the CPU.
#pragma once

#include <optional>

#include "attention/attention.h"

namespace splitcore::ascend {

struct Options {
  // A factor for the bias. A bias of minus infinity hides its key whatever the factor is.
  float bias_scale = 1;
  // Optional outputs, float32 and shaped like lse: each row's largest score, and its sum of
  // exp(score - largest). A row that sees no key gets minus infinity and 0.
  std::optional<MutableTensorView> row_max = {};
  std::optional<MutableTensorView> row_sum = {};
  // The quantisation of the output. Give both or neither, as float32 [q_heads, v's width]. With
  // them, `out` is int8 and receives result * scale + offset, rounded (ties to even) and saturated.
  // NaN becomes 0.
  std::optional<TensorView> out_scale = {};
  std::optional<TensorView> out_offset = {};
  // If set, each weight exp(score - row maximum) is multiplied by this and rounded to int8 before
  // it multiplies v. The softmax's denominator is neither scaled nor rounded. The call then runs
  // twice, first to find the maxima, and needs `row_max` to hold them.
  std::optional<float> weight_scale = {};
};

// Computes attention as `splitcore::attention` does, with `ascend_options` applied.
void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options,
               const Options& ascend_options);

}  // namespace splitcore::ascend
