#pragma once

#include "attention/call/attention_call.h"

namespace splitcore {

// The size of a shape's last axis, if `place` is 1, or of the axis before it, if 2, and so on. An
// axis that the shape lacks has size 1.
inline int64_t trailing_size(const Dims& shape, int place) {
  return place <= shape.rank() ? shape[shape.rank() - place] : 1;
}

// The shape that a bias or a mask's tensor must broadcast to.
struct MaskShape {
  int64_t batch;
  int64_t heads;
  int64_t queries;
  int64_t keys;
  // True if the last two axes need only be long enough, because they are indexed by position. If
  // they are indexed by slot, they must match the padded sizes. See `DenseMaskIndex`.
  bool may_be_longer;

  Dims dims() const { return {batch, heads, queries, keys}; }
  bool admits(const Dims& shape) const;
};

// The shape of a call's bias and `mask.keep`. The call's sequences must have been checked.
MaskShape dense_mask_shape(const AttentionCall& call);

}  // namespace splitcore
