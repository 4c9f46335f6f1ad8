#pragma once

#include <vector>

#include "core/integers.h"

namespace splitcore {

// Sorts ranges by `begin`, taken as unsigned, in linear time.
void sort_ranges(std::vector<Range>& ranges);

}  // namespace splitcore
