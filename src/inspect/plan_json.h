// Plans as JSON. docs/api.md defines the fields.
#pragma once

#include <functional>
#include <string>

#include "attention/attention_plan.h"

namespace splitcore::inspect {

// Describes the whole plan, as `Plan::to_json` does.
std::string plan_json(const AttentionPlan& plan);

// How a plan's problem is divided among the workers of some machine.
struct Shares {
  const Passes& passes;
  const MachineModel& model;
  // Returns an item's keys. Leave it unset if the machine places its tiles as we do.
  std::function<Range(const Item&)> keys_of = {};
};

// Describes `shares` in place of the plan's own. It leaves out `version`, and the fields that only
// a run on this CPU has: `isa` and `workspace_bytes`.
std::string shares_json(const AttentionPlan& plan, const Shares& shares);

}  // namespace splitcore::inspect
