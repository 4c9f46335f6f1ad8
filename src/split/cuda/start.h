#pragma once

#include "runtime/cuda/backend.h"

namespace splitcore::cuda {

// Queues the split kernel that suits the job.
void start_split(Launch launch, const SplitJob& job);

}  // namespace splitcore::cuda
