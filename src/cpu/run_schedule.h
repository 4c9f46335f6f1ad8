#pragma once

#include <cstddef>
#include <span>

#include "geometry/attention_call.h"
#include "cpu/tiling.h"
#include "plan/schedule.h"

namespace splitcore {

// Enough for any executor.
size_t workspace_bytes(const Schedule& schedule, const Tiling& tiling, int64_t batch);

// `memory` is empty, or of at least `workspace_bytes`; then nothing is allocated.
void run_schedule(const Schedule& schedule, const Tiling& tiling, const AttentionCall& call,
                  std::span<std::byte> memory, Executor& executor);

}  // namespace splitcore
