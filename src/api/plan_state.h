#pragma once

#include "cpu/tiling.h"
#include "plan/passes.h"
#include "splitcore/plan.h"

namespace splitcore::detail {

struct PlanState {
  Problem problem;
  Tiling tiling;
  Passes passes;
};

}  // namespace splitcore::detail
