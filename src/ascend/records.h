#pragma once

#include <vector>

#include "ascend/line.h"

namespace splitcore::ascend {

// Converts a partition of the line to the records that Ascend's kernels read: where each core
// stops, which row blocks need a merge, and how the merges are divided among the reducers.
AscendPlan ascend_records(const Problem& problem, const AscendLine& line,
                          const std::vector<Cut>& cuts, const AscendCores& cores);

}  // namespace splitcore::ascend
