#pragma once

#include <span>

#include "runtime/cuda/backend.h"
#include "split/schedule.h"
#include "splitcore/split.h"

namespace splitcore::cuda {

// Queues a split that has passed its checks. `outputs` has the address of each non-empty piece.
void run_split(const SplitSchedule& schedule, const RawView& x, std::span<std::byte* const> outputs,
               Queue queue);

}  // namespace splitcore::cuda
