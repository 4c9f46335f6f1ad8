#pragma once

#include "attention/plan/row_blocks.h"

namespace splitcore {

// The cost of taking a row block through those of its keys before `key` that the workload's block
// mask keeps, without item or merge costs. It counts the mask's bits, so its time goes with the
// blocks and not with the tiles.
//
// A key is read once if any row keeps it, and is multiplied only by the rows that do. Where the
// band's edge crosses a row of blocks, half of the pairs are taken to be visible. On a machine
// that pads its tiles, each run of kept keys is taken to need the padding of a single block.
double kept_cost_before_key(const Workload& workload, const MachineModel& model,
                            const RowBlock& block, int64_t key);

}  // namespace splitcore
