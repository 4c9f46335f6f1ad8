#pragma once

#include "attention/cuda/gpu_tiles.h"
#include "attention/plan/head_shape.h"
#include "attention/plan/machine_model.h"

namespace splitcore {

// The planner's model of a GPU: the kernels' tile sizes, with costs from an H100 SXM's published
// peaks. No cost was measured on a GPU. `workers_each` is the number of workers on each
// multiprocessor.
MachineModel gpu_model(const HeadShape& shape, int workers,
                       int workers_each = kBlocksPerMultiprocessor);

}  // namespace splitcore
