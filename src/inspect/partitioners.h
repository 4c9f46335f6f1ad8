#pragma once

#include "attention/plan/schedule.h"

namespace splitcore::inspect {

// The ways of dividing a line between cores that `splitcore plan` compares. docs/planner.md
// describes them.
enum class Partitioner : uint8_t { kWholeHeads, kFolded, kAscend, kOurs };

// Divides any line among at most `workers` workers, as `partitioner` does.
Schedule schedule_line(const Line& line, Partitioner partitioner, int workers,
                       const MachineModel& model);

}  // namespace splitcore::inspect
