// Planning for calls that bring no plan. A model's layers make the same call one after another, so
// each thread keeps the last plan that it made.
#pragma once

#include <memory>

#include "attention/attention_plan.h"

namespace splitcore {

// The plan for a checked call: the calling thread's last plan if that fits, or else a new one.
std::shared_ptr<const AttentionPlan> plan_of_call(const AttentionCall& call,
                                                  const AttentionOptions& options);

// Frees the calling thread's last plan.
void forget_last_plan();

}  // namespace splitcore
