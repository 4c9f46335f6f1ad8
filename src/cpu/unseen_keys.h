// With compute="int8", a step's keys share K's mean and V's scales, so a huge value in one key
// costs the others their precision. Keys that no row of the block sees must therefore not count.
#pragma once

#include "cpu/key_tile.h"
#include "cpu/tile_mask.h"

namespace splitcore {

// Whether a step can hold such keys. The band alone leaves none, because steps follow it.
bool may_have_unseen_keys(const RunContext& run);

enum class StepProducts : uint8_t {
  kNone,      // No key of the step is seen.
  kIntegers,  // Every key that is left counts.
  // Some keys are hidden only by a very negative bias, as in the usual additive masks. They cannot
  // be blanked, because a row whose keys all have such a bias still attends to them.
  kFloats,
};

// Says how the current step's products can be taken. For integers, it overwrites the staged rows
// of the keys that none of the panels sees: K with the mean of the other keys, and V with zeros.
// `scores` is scratch memory for one panel.
StepProducts blank_unseen_keys(const RunContext& run, std::span<const Panel> panels, TileMask& mask,
                               float* scores, KeyTile& keys, KeyTile& values);

}  // namespace splitcore
