// Everything that writes to the caller's output.
#pragma once

#include "attention/cpu/run_context.h"
#include "attention/plan/schedule.h"

namespace splitcore {

// Takes a row that has seen all of this pass's keys. The pooled pass keeps it for the main pass,
// which adds that and the sink, and writes the output.
void finish_row(const RunContext& run, QueryRow row, RowResult result);

// Joins the parts of these rows of a split block, in key order, and finishes them.
void merge_and_finish(const RunContext& run, const Merge& merge, Range rows);

// Writes empty rows in the query slots that no sequence uses. Task `task` of `tasks` does its part.
void write_padding(const RunContext& run, int task, int tasks);

}  // namespace splitcore
