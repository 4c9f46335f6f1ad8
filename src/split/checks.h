#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "runtime/placement.h"
#include "split/schedule.h"
#include "splitcore/split.h"

namespace splitcore {

// "[2, 3]"
std::string list_text(std::span<const int64_t> values);

SplitProblem check_split_problem(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts);

// Returns the memory of the pieces that are not empty.
std::vector<std::byte*> check_split_arrays(const SplitProblem& problem, const RawView& x,
                                           std::span<const MutableRawView> out);
// For arrays that have passed the check above.
Placement check_split_devices(const RawView& x, std::span<const MutableRawView> out);

}  // namespace splitcore
