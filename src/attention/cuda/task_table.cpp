#include "attention/cuda/task_table.h"

#include <algorithm>

namespace splitcore::cuda {
namespace {

TaskRows rows_of(const RowBlock& block, int64_t first_partial_row) {
  return {block.first_row, first_partial_row, block.sequence, block.first_head, block.row_step};
}

void add_merge(const Merge& merge, PassTasks& pass) {
  pass.merges.push_back(
      {rows_of(merge.block, merge.first_partial_row), merge.block.rows, merge.parts});
  pass.most_merge_rows = std::max(pass.most_merge_rows, merge.block.rows);
}

// Converts one pass's schedule. Only `finish_rows` reads and writes the results over the shared
// prefix. So if a sequence is in the cascade pass, even its unsplit row blocks get a merge, of a
// single part.
PassTasks list_pass(const Schedule& schedule, const auto& in_cascade) {
  PassTasks pass;
  pass.partial_rows = schedule.partial_rows;
  for (const Merge& merge : schedule.merges) add_merge(merge, pass);

  pass.tasks.reserve(schedule.items.size());
  for (const Item& item : schedule.items) {
    int64_t first_partial_row = item.first_partial_row;
    if (first_partial_row == Item::kWholeBlock && in_cascade(item.block.sequence)) {
      first_partial_row = pass.partial_rows;
      add_merge({item.block, first_partial_row, 1}, pass);
      pass.partial_rows += item.block.rows;
    }
    pass.tasks.push_back({rows_of(item.block, first_partial_row),
                          static_cast<int16_t>(item.block.rows), item.block.is_decode,
                          static_cast<int32_t>(item.tiles.begin),
                          static_cast<int32_t>(item.tiles.end), item.planned});
  }
  pass.worker_starts.push_back(0);
  for (const Range items : schedule.worker_items) {
    pass.worker_starts.push_back(static_cast<int32_t>(items.end));
  }
  return pass;
}

}  // namespace

GpuPlan list_tasks(const Passes& passes, const MachineModel& model) {
  return {
      list_pass(passes.cascade, [](int64_t /*sequence*/) { return true; }),
      list_pass(passes.main,
                [&](int64_t sequence) { return passes.cascade_start(sequence) != kNotInCascade; }),
      model.prefill.keys, model.decode.keys, passes.main.cut_rule};
}

}  // namespace splitcore::cuda
