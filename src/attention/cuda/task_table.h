// A plan's schedules in the compact form that is sent to the GPU with each run.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/plan/passes.h"

namespace splitcore::cuda {

// Rows of one KV head, as `RowBlock` counts them.
struct TaskRows {
  int64_t first_row;
  // The workspace row where partial results start, or `Item::kWholeBlock`.
  int64_t first_partial_row;
  int32_t sequence;
  int32_t head;
};

struct Task : TaskRows {
  int16_t rows;
  bool is_decode;
  // It takes tiles [first_tile, end_tile) of its block, if the lengths are the planned ones.
  int32_t first_tile;
  int32_t end_tile;
  PlannedBlock planned;
};

struct TaskMerge : TaskRows {
  int32_t rows;
  int32_t parts;
};

struct PassTasks {
  std::vector<Task> tasks;
  std::vector<int32_t> worker_starts;  // And the end of the last worker's tasks.
  std::vector<TaskMerge> merges;
  int most_merge_rows = 0;
  int64_t partial_rows = 0;
};

// The part of an `AttentionPlan` that only a GPU needs.
struct GpuPlan {
  PassTasks cascade;
  PassTasks main;
  int prefill_tile_keys = 0;
  int decode_tile_keys = 0;
  CutRule cut_rule = CutRule::kProportional;
};

GpuPlan list_tasks(const Passes& passes, const MachineModel& model);

}  // namespace splitcore::cuda
