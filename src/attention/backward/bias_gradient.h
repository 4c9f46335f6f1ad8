#pragma once

#include "attention/backward/score_tiles.h"

namespace splitcore {

// Computes the gradient of the bias.
//
// An element of a bias that broadcasts collects from many sequences, heads, queries or keys, which
// the rounds give to different threads. So this stage recomputes the score gradients, for one patch
// of the bias at a time, and sums them in float64 in a fixed order.
class BiasGradient {
 public:
  // `gradient` is the call's `d_bias`.
  BiasGradient(Arena& arena, const BackwardContext& context, const MutableRowArray& gradient);

  int64_t patches() const {
    return gradient_.batch * gradient_.heads * row_patches_ * column_patches_;
  }
  void write_patch(int64_t index, StopCheck& stop);

 private:
  // A rectangle of the bias, in one of its sequences and heads.
  struct Patch {
    int64_t outer;
    int64_t head;
    Range rows;
    Range columns;
  };

  void add_head(const Patch& patch, int32_t sequence, int64_t head, StopCheck& stop);
  // `origin` is the query and the key that fall on the patch's first element.
  struct Origin {
    int64_t query;
    int64_t key;
  };
  void add_panel(const Panel& panel, const StripKeys& keys, Origin origin);

  const BackwardContext& context_;
  const MutableRowArray& gradient_;
  int patch_rows_;
  int patch_columns_;
  int64_t row_patches_;
  int64_t column_patches_;
  ScoreTiles tiles_;
  float* by_row_;  // One panel's score gradients, as [rows][kMaxStripKeys].
  double* sums_;   // [patch_rows_][patch_columns_]
};

}  // namespace splitcore
