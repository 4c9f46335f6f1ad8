#pragma once

#include "attention/cpu/block_panels.h"

namespace splitcore {

// Repairs rows whose accumulator overflows float32 although V is finite. That can happen because
// the accumulator is divided by the sum of the weights only at the end. The segment runs again with
// those rows' weights scaled down by a power of two. The results of the block's other rows do not
// change.
class LargeValues {
 public:
  LargeValues(Arena& arena, const Tiling& tiling);

  // Records which rows overflowed in the last pass, and returns whether any did. That pass must
  // have run without V's own non-finite elements: see `NonFiniteValues`.
  bool find(const RunContext& run, BlockPanels& panels);
  // Scales down the weights of the panel's rows that overflowed. `weights` is [keys][panel rows].
  void scale_down(const Panel& panel, int64_t keys, float* weights) const;
  // Undoes the scaling in a row's result.
  void restore(int block_row, RowResult& result) const;

 private:
  int width_;
  bool* overflowed_;  // [block rows]
};

}  // namespace splitcore
