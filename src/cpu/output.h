// Everything that writes to the caller's output.
#pragma once

#include "cpu/run_context.h"
#include "plan/schedule.h"

namespace splitcore {

// Normalises a row's totals into the output.
void write_row(const RunContext& run, QueryRow row, SoftmaxState state, const float* totals);

// Joins the parts of these rows of a split block, in key order, and writes them.
void merge_and_write(const RunContext& run, const Merge& merge, Range rows);

// Writes empty rows in the query slots that no sequence uses. Task `task` of `tasks` does its part.
void write_padding(const RunContext& run, int task, int tasks);

}  // namespace splitcore
