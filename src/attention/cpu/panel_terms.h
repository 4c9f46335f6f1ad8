// Applies ALiBi and dropout to one panel over a strip. Both depend on where each row is, so this
// code fills the kernels' per-row tables. The forward and backward drivers share it.
#pragma once

#include <span>

#include "attention/cpu/block_panels.h"

namespace splitcore {

// Subtracts ALiBi's distances from the panel's scores. The call must have slopes.
void subtract_alibi(const RunContext& run, const Panel& panel, Range keys, float* scores);

// Zeroes the panel's weights that dropout drops. The call must have dropout. The weights that are
// kept are not scaled here but in the finished row, so that rounded ones stay exact.
void drop_panel_weights(const RunContext& run, const Panel& panel, Range keys, float* weights);

// Returns the dropout kernels' table for the panel, over the keys from `first_key`.
PanelDropout panel_dropout(const CheckedDropout& dropout, const Panel& panel, int lanes,
                           int64_t first_key);

// Sets `kept[key]` to whether dropout keeps the row's weight for that key.
void list_kept_keys(const AttentionKernels& kernels, const CheckedDropout& dropout, QueryRow row,
                    std::span<bool> kept);

}  // namespace splitcore
