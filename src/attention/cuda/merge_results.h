#pragma once

#include <span>

#include "runtime/cuda/backend.h"
#include "splitcore/attention.h"

namespace splitcore::cuda {

// Queues `merge`, for arguments that have passed its checks.
void merge_results(std::span<const PartialResult> parts, const Outputs& outputs, Queue queue);

}  // namespace splitcore::cuda
