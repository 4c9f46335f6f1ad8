// Plans as JSON. docs/api.md defines the fields.
#pragma once

#include <functional>
#include <string>

#include "attention/attention_plan.h"

namespace splitcore::inspect {

// The whole description of a plan, as `Plan::to_json` gives it.
std::string plan_json(const AttentionPlan& plan);

// The shares of a plan's problem on some machine.
struct Shares {
  const Passes& passes;
  const MachineModel& model;
  // Gives an item's keys. It may be empty if the machine's tiles lie where ours do.
  std::function<Range(const Item&)> keys_of = {};
};

// The same description for other shares, without the fields that hold only for a run here.
std::string shares_json(const AttentionPlan& plan, const Shares& shares);

}  // namespace splitcore::inspect
