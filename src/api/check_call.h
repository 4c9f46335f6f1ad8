#pragma once

#include <string_view>

#include "geometry/attention_call.h"

namespace splitcore {

// Checks that q, k and v fit together.
void check_inputs(const Inputs& inputs);

void check_heads(int64_t q_heads, int64_t kv_heads);
void check_lengths(std::string_view name, std::span<const int64_t> lens, int64_t batch,
                   int64_t capacity);
// The fields of a mask that are not tensors.
void check_band(const Mask& mask, int64_t batch);

// `shape` is that of the result, and `dtype` that of the inputs.
void check_outputs(const Outputs& outputs, const Dims& shape, DType dtype);
void check_not_overwritten(const Outputs& outputs, std::string_view name, const TensorView& input);

// Calls visit(name, tensor) for every tensor that a call reads.
template <class Visit>
void for_each_input(const Inputs& inputs, const Mask& mask, const Scoring& scoring,
                    const Visit& visit) {
  visit("q", inputs.q);
  visit("k", inputs.k);
  visit("v", inputs.v);
  if (mask.keep) visit("mask.keep", *mask.keep);
  if (scoring.bias) visit("bias", *scoring.bias);
}

// Checks a whole call, without allocating.
AttentionCall check_call(const Inputs& inputs, const Outputs& outputs, const Sequences& sequences,
                         const Mask& mask, const Scoring& scoring);

}  // namespace splitcore
