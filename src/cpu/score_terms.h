#pragma once

#include "cpu/block_panels.h"

namespace splitcore {

// The soft cap and ALiBi, where the call has them.
void apply_score_terms(const RunContext& run, const Panel& panel, Range keys, float* scores);

}  // namespace splitcore
