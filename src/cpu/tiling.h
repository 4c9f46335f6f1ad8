#pragma once

#include "kernels/kernel_table.h"
#include "plan/machine_model.h"
#include "splitcore/tensor.h"

namespace splitcore {

struct HeadShape {
  int qk_width = 0;
  int v_width = 0;
  DType dtype = DType::kFloat32;
};

// How one instruction set runs one head shape: block sizes and their costs.
struct Tiling {
  Tiling(const KernelTable& kernels, HeadShape shape, int workers);

  // A width in whole vectors.
  int padded(int width) const;
  // Floats between staged rows: an odd number of cache lines, so that a column spreads over L1.
  static int pitch(int width);

  const KernelTable* kernels;
  HeadShape shape;
  MachineModel model;
};

}  // namespace splitcore
