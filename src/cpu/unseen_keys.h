// With compute="int8", a step's keys share K's mean and V's scales, so a huge value in one key
// costs the others their precision. Keys that no row of the block sees must therefore not count.
#pragma once

#include "cpu/key_tile.h"
#include "cpu/tile_mask.h"

namespace splitcore {

// Whether a step can hold such keys. The band alone leaves none, because steps follow it.
bool may_have_unseen_keys(const RunContext& run);

// Overwrites the staged rows of the current step's keys that none of the panels sees: K with the
// mean of the other keys, and V with zeros. Returns false if no key is seen at all. `scores` is
// scratch memory for one panel.
bool blank_unseen_keys(const RunContext& run, std::span<const Panel> panels, TileMask& mask,
                       float* scores, KeyTile& keys, KeyTile& values);

}  // namespace splitcore
