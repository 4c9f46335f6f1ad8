#pragma once

#include <vector>

#include "ascend/line.h"

namespace splitcore::ascend {

// Cuts as the records that Ascend's kernels read, with the merges shared between its reducers.
AscendPlan ascend_records(const Problem& problem, const AscendLine& line,
                          const std::vector<Cut>& cuts, const AscendCores& cores);

}  // namespace splitcore::ascend
