// Plans for machines other than this one, and by partitioners other than ours, as `splitcore plan`
// shows them. They are only described, and never run.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ascend/planners.h"
#include "attention/attention_plan.h"
#include "inspect/partitioners.h"

namespace splitcore::inspect {

enum class MachineKind : uint8_t { kCpu, kAscend, kH100 };

struct Machine {
  MachineKind kind = MachineKind::kCpu;
  int64_t cores = 0;
  ascend::AscendTiles ascend_tiles = {};  // Used only for kAscend.
};

// Plans the problem of `plan` again, with this machine's tiles and costs and with this partitioner.
// Returns the fields `problem`, `workers`, `merges` and `pooled` of `Plan::to_json`, as JSON.
std::string describe_on_machine(const AttentionPlan& plan, const Machine& machine,
                                Partitioner partitioner);

// Our plan of a split, with the tensor seen as a matrix. Each worker takes one band of the rows and
// one band of the columns. A band lies between two neighbouring cuts.
struct SplitGrid {
  std::string_view strategy;
  std::vector<int64_t> row_cuts;
  std::vector<int64_t> column_cuts_bytes;
};

// Checks a split and plans it for at most `workers` workers, without running it.
SplitGrid split_grid(std::vector<int64_t> shape, int64_t element_bytes, Cuts cuts, int64_t workers);

}  // namespace splitcore::inspect
