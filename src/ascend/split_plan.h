#pragma once

#include <cstdint>

#include "ascend/planners.h"
#include "split/schedule.h"

namespace splitcore::ascend {

// Plans a checked split as Ascend does. `by_count` selects its Split operator, which takes a number
// of equal pieces. Otherwise the operator is SplitV, which takes a list of sizes.
AscendSplitPlan plan_ascend_split(const SplitProblem& problem, bool by_count, int64_t cores,
                                  int64_t buffer_bytes);

}  // namespace splitcore::ascend
