#pragma once

#include "attention/cpu/block_panels.h"
#include "attention/cpu/operand_strip.h"

namespace splitcore {

// A hidden key has weight 0, but 0 times NaN or infinity is NaN. So when a segment ends
// non-finite, it runs again with those elements of V set aside here and added only to the rows
// that see them. Every other row gets the bits that it would with finite data.
class NonFiniteValues {
 public:
  NonFiniteValues(Arena& arena, const Tiling& tiling);

  void reset(int block_rows);
  // Moves the non-finite elements out of the staged tile, leaving zeros.
  void extract(OperandStrip& values);
  // Credits them to the panel's rows whose masked scores show that they see those keys.
  void credit(const Panel& panel, Range keys, const float* scores);
  void add_to(int block_row, float* accumulator) const;

 private:
  const VectorKernels& kernels_;
  int64_t width_;     // In whole vectors.
  int64_t* keys_;     // [count]
  float* extracted_;  // [count][width]
  float* credited_;   // [block rows][width]
  int count_ = 0;
};

}  // namespace splitcore
