#pragma once

#include "attention/cpu/block_panels.h"
#include "attention/cpu/operand_strip.h"

namespace splitcore {

// Prepares scales of V for a repair pass. One that is not finite becomes zero, because
// `NonFiniteValues` adds the values that it scales afterwards.
void clean_scales(std::span<float> scales);

// Keeps NaN and infinity in V out of the rows that do not see them.
//
// A hidden key has weight 0, but 0 times NaN or infinity is NaN. So in a repair pass, this class
// replaces those elements of V by zeros, and afterwards adds them only to the rows that see their
// keys. Every other row gets the bits that it would get with finite data.
class NonFiniteValues {
 public:
  NonFiniteValues(Arena& arena, const Tiling& tiling);

  // Starts a pass over a block with this many rows.
  void reset(int block_rows);
  // Moves the non-finite elements out of a copy of the strip of V, and leaves zeros in their place.
  void extract(OperandStrip& values);
  // Adds the elements extracted from this strip to the sums of the panel's rows that see their
  // keys. A row sees a key unless its score, after the masks, is minus infinity.
  void credit(const Panel& panel, Range keys, const float* scores);
  // Adds the sum of the non-finite elements that a row saw to that row's accumulator.
  void add_to(int block_row, float* accumulator) const;

 private:
  const VectorKernels& kernels_;
  int64_t width_;     // V's width, rounded up to whole vectors.
  int64_t* keys_;     // [count_]: the strip's keys that have non-finite elements.
  float* extracted_;  // [count_][width_]: those elements, with zeros for the finite ones.
  float* credited_;   // [block rows][width_]: the sum of the extracted elements that each row saw.
  int count_ = 0;
};

}  // namespace splitcore
