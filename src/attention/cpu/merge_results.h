#pragma once

#include <span>

#include "splitcore/gradients.h"

namespace splitcore {

// Runs `merge` on the CPU, for arguments that have passed its checks.
void merge_results(std::span<const PartialResult> parts, const Outputs& outputs,
                   Executor& executor);

// Computes a checked `merge_backward`.
void differentiate_merge(std::span<const PartialResult> parts, const OutputGradients& incoming,
                         std::span<const Outputs> gradients, Executor& executor);

}  // namespace splitcore
