#pragma once

#include <span>

#include "runtime/cuda/backend.h"
#include "split/schedule.h"
#include "splitcore/split.h"

namespace splitcore::cuda {

// Queues a checked split. `outputs` has the memory of the pieces that are not empty.
void run_split(const SplitSchedule& schedule, const RawView& x, std::span<std::byte* const> outputs,
               Queue queue);

}  // namespace splitcore::cuda
