#pragma once

#include <cstddef>
#include <span>

#include "split/kernels/kernel_table.h"
#include "split/schedule.h"
#include "splitcore/split.h"

namespace splitcore {

// `outputs` has one entry for each piece that is not empty.
void run_split(const SplitSchedule& schedule, const SplitKernels& kernels, const RawView& x,
               std::span<std::byte* const> outputs, Executor& executor);

}  // namespace splitcore
