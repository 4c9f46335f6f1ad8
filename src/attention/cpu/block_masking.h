// Turns a block mask into booleans for one panel and strip, so that `StripMask` can apply them as
// it does `mask.keep`.
#pragma once

#include "attention/cpu/block_panels.h"

namespace splitcore {

// Booleans for one panel and strip, as [panel rows][kMaxStripKeys].
inline constexpr int64_t kPanelBooleans = int64_t{kMaxPanelRows} * kMaxStripKeys;

// Sets `shown` to whether each row's own blocks keep each of `keys`.
void stage_kept_blocks(const RunContext& run, const Panel& panel, Range keys, std::byte* shown);

// Sets `shown` to what the masks of partial blocks show, and to true in other blocks. Returns
// false, and leaves `shown` alone, if the panel and `keys` meet no partial block.
bool stage_partial_blocks(const RunContext& run, const PartialRowArrays& partial,
                          const Panel& panel, Range keys, std::byte* shown);

}  // namespace splitcore
