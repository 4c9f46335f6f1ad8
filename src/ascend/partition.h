#pragma once

#include <vector>

#include "attention/plan/line.h"

namespace splitcore::ascend {

// Divides a line among at most `cores` cores as Ascend's planner does. Each core in turn takes
// about an even share of the cost that is left. Several core counts are tried, and the one whose
// largest share is smallest wins.
//
// Share i runs from cut i to cut i + 1. Every share has at least one unit, unless the whole line
// has none. The last cut may stop before the line's end if the remaining blocks have no units.
std::vector<Cut> ascend_partition(const Line& line, int cores);

}  // namespace splitcore::ascend
