#pragma once

#include "cpu/tiling.h"
#include "plan/schedule.h"
#include "splitcore/plan.h"

namespace splitcore::detail {

struct PlanState {
  Problem problem;
  Tiling tiling;
  Schedule schedule;
};

}  // namespace splitcore::detail
