#pragma once

#include <cstdint>

#include "ascend/planners.h"
#include "split/schedule.h"

namespace splitcore::ascend {

// Ascend's tiling of a split. `by_count` is for its Split operator, and else it is SplitV.
AscendSplitPlan plan_ascend_split(const SplitProblem& problem, bool by_count, int64_t cores,
                                  int64_t buffer_bytes);

}  // namespace splitcore::ascend
