#pragma once

#include "cpu/sequence.h"
#include "kernels/kernel_table.h"

namespace splitcore {

// The rows of one KV head that a kernel takes at once.
struct Panel {
  PanelSoftmax softmax;
  const PanelKernels* kernels;
  // [kernels->rows]. Past the first `used_rows`, the last of those repeats.
  QueryRow rows[kMaxPanelRows];
  int used_rows;
  int first_block_row;
  Coverage coverage;
  float* queries;
  float* totals;
};

}  // namespace splitcore
