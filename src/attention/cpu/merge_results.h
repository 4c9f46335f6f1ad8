#pragma once

#include <span>

#include "splitcore/attention.h"

namespace splitcore {

// Runs `merge` on the CPU, for arguments that have passed its checks.
void merge_results(std::span<const PartialResult> parts, const Outputs& outputs,
                   Executor& executor);

}  // namespace splitcore
