#pragma once

#include <vector>

#include "attention/plan/line.h"

namespace splitcore {

// Cuts the line into at most `workers` shares, none empty, so that the largest costs as little as
// it can. Share i runs from cut i to cut i + 1.
std::vector<Cut> partition(const Line& line, int workers);

}  // namespace splitcore
