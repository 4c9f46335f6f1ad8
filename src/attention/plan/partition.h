#pragma once

#include <vector>

#include "attention/plan/line.h"

namespace splitcore {

// Cuts the line into at most `workers` shares, none of them empty, so that the cost of the most
// expensive share is as low as possible. Share i runs from cut i to cut i + 1.
std::vector<Cut> partition(const Line& line, int workers);

}  // namespace splitcore
