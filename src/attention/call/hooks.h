#pragma once

#include <cstdint>
#include <span>

#include "attention/geometry/softmax_state.h"
#include "core/row_array.h"

namespace splitcore {

// The places where a caller inside the library can change or observe the CPU's arithmetic. The
// emulation of Ascend's operators uses them. A row is named by its index in the output. Several
// threads call the hooks at once, for different rows.
class AttentionHooks {
 public:
  // May change part of one row of the bias, as float32, before it is added to the scores.
  virtual void adjust_bias(std::span<float> bias) const = 0;

  // Whether `adjust_weights` is to be called.
  virtual bool adjusts_weights() const = 0;
  // May change `count` of a row's weights before they multiply V. The weights lie `stride` floats
  // apart, and each is exp(score - max). The softmax's denominator is not affected.
  virtual void adjust_weights(RowIndex row, float max, float* weights, int64_t count,
                              int64_t stride) const = 0;

  // Receives a row's final softmax state. A row of padding has an empty one.
  virtual void record_row(RowIndex row, SoftmaxState state) const = 0;

 protected:
  ~AttentionHooks() = default;
};

}  // namespace splitcore
