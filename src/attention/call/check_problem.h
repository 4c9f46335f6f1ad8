// The checks of a plan's problem, and of a call against the plan that is to run it.
#pragma once

#include "attention/call/attention_call.h"
#include "splitcore/plan.h"

namespace splitcore {

void check_heads(int64_t q_heads, int64_t kv_heads);

// Checks the fields of a mask that are not tensors, for a batch of this size.
void check_band(const Mask& mask, int64_t batch);

void check_problem(const Problem& problem);

// Checks that a plan for `problem` on `device` can run a call that has passed `check_operands`.
// Call it before `check_options`. If the call does not match the plan, that function's error would
// wrongly blame the planned lengths.
void check_fits_problem(const Problem& problem, Device device, const AttentionCall& call,
                        const Sequences& sequences);

}  // namespace splitcore
