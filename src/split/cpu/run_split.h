#pragma once

#include <cstddef>
#include <span>

#include "split/kernels/kernel_table.h"
#include "split/schedule.h"
#include "splitcore/split.h"

namespace splitcore {

// Runs a planned split on the CPU. The arrays must have passed check_split_arrays, and `outputs`
// has one address for each piece that is not empty.
void run_split(const SplitSchedule& schedule, const SplitKernels& kernels, const RawView& x,
               std::span<std::byte* const> outputs, Executor& executor);

}  // namespace splitcore
