#pragma once

#include <vector>

#include "attention/plan/line.h"

namespace splitcore::ascend {

// Ascend's partitioner. Each core in turn takes about an even share of what is left, and the best
// of several core counts is kept. Share i runs from cut i to cut i + 1, and has a step unless the
// line has none. The last cut may leave out blocks that have no step.
std::vector<Cut> ascend_partition(const Line& line, int cores);

}  // namespace splitcore::ascend
