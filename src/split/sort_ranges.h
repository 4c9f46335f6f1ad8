#pragma once

#include <vector>

#include "core/integers.h"

namespace splitcore {

// By `begin`, taken as unsigned, in linear time.
void sort_ranges(std::vector<Range>& ranges);

}  // namespace splitcore
