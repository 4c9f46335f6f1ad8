#pragma once

#include <cstddef>
#include <span>

#include "cpu/tiling.h"
#include "plan/passes.h"

namespace splitcore {

// Enough for any executor.
size_t workspace_bytes(const Passes& passes, const Tiling& tiling, int64_t batch);

// `memory` is empty, or of at least `workspace_bytes`; then nothing is allocated.
void run_passes(const Passes& passes, const Tiling& tiling, const AttentionCall& call,
                std::span<std::byte> memory, Executor& executor);

}  // namespace splitcore
