// Checks a split's arguments. Each check throws an Error that names the argument at fault.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "runtime/placement.h"
#include "split/schedule.h"
#include "splitcore/split.h"

namespace splitcore {

// Formats values as "[2, 3]".
std::string list_text(std::span<const int64_t> values);

// Checks the shape and the cuts, and resolves a negative axis, a size of -1 or a count of pieces.
SplitProblem check_split_problem(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts);

// Checks that x and `out` fit the problem, and that the outputs are contiguous and overlap neither
// x nor each other. Returns the addresses of the outputs that are not empty.
std::vector<std::byte*> check_split_arrays(const SplitProblem& problem, const RawView& x,
                                           std::span<const MutableRawView> out);
// Checks that all the arrays are on one device. They must have passed check_split_arrays.
Placement check_split_devices(const RawView& x, std::span<const MutableRawView> out);

}  // namespace splitcore
