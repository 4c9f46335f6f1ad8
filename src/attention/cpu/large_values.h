#pragma once

#include "attention/cpu/block_panels.h"

namespace splitcore {

// Mends rows whose weighted sum of finite values overflows float32 before it is divided by the sum
// of the weights. Their segment runs again with their weights scaled down by a power of two. The
// block's other rows keep their bits.
class LargeValues {
 public:
  LargeValues(Arena& arena, const Tiling& tiling);

  // Notes the rows that overflowed, and returns whether there are any. V's own non-finite elements
  // must have been set aside.
  bool find(const RunContext& run, BlockPanels& panels);
  // `weights` is [keys][the panel's rows].
  void scale_down(const Panel& panel, int64_t keys, float* weights) const;
  // Undoes the scaling in a row's result.
  void restore(int block_row, RowResult& result) const;

 private:
  int width_;
  bool* overflowed_;  // [block rows]
};

}  // namespace splitcore
