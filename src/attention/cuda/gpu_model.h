#pragma once

#include "attention/cuda/gpu_tiles.h"
#include "attention/plan/head_shape.h"
#include "attention/plan/machine_model.h"

namespace splitcore {

// The GPU kernels' tiles, with costs from an H100 SXM's published peaks. No GPU has been timed for
// it. `workers_each` workers share a multiprocessor.
MachineModel gpu_model(const HeadShape& shape, int workers,
                       int workers_each = kBlocksPerMultiprocessor);

}  // namespace splitcore
