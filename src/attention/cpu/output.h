// Everything that writes to the caller's output.
#pragma once

#include "attention/cpu/run_context.h"

namespace splitcore {

// Finishes a row, given its result over all of this pass's keys. In the cascade pass, this stores
// the result in the workspace. In the main pass, it merges in the row's cascade result and its
// sink, if it has them, and writes the output. It may change `result`.
void finish_row(const RunContext& run, QueryRow row, RowResult& result);

// Writes zeros, with an lse of minus infinity, to the query slots that no sequence uses. The work
// is divided between `tasks` tasks, and `task` is the index of the calling one.
void write_padding(const RunContext& run, int task, int tasks);

}  // namespace splitcore
