// Finds an item's keys when a plan is run with shorter sequences than it was made for.
#pragma once

#include "attention/geometry/band.h"

namespace splitcore {

// How a plan's cuts respond when a run's sequence is shorter than the planned one.
enum class CutRule : bool {
  // Cuts move in proportion, so every worker keeps its fraction of the row block.
  kProportional,
  // Cuts stay at their tiles, which batch invariance needs. Later items may be left empty.
  kFixed,
};

// A cut that has moved falls at a multiple of this many of the block's visible keys. If the visible
// keys begin with the sequence's first, the cut then never splits a page of 16 slots.
inline constexpr int64_t kMovedCutKeys = 16;

// The size of a row block in the plan.
struct PlannedBlock {
  int32_t tiles = 0;
  int32_t keys = 0;  // The keys that at least one of its rows sees.
};

// Returns the keys that an item takes in a run. The plan gave the item `tiles` of its block, and in
// this run the block sees `visible`. The items of a block take each of those keys exactly once. If
// the block has as many keys as were planned, each item takes its planned tiles.
SPLITCORE_HOST_DEVICE constexpr KeySet keys_in_run(Range tiles, PlannedBlock planned,
                                                   const KeySet& visible, int64_t tile_keys,
                                                   CutRule rule) {
  const bool is_last = tiles.end == planned.tiles;
  if (rule == CutRule::kFixed || visible.size() == planned.keys) {
    const int64_t count = visible.tile_count(tile_keys);
    return visible.in_tiles({tiles.begin, is_last ? count : smaller(tiles.end, count)}, tile_keys);
  }
  const auto move = [&](int64_t tile) -> int64_t {
    if (tile == 0) return 0;
    const int64_t keys_before = smaller<int64_t>(tile * tile_keys, planned.keys);
    return keys_before * visible.size() / planned.keys / kMovedCutKeys * kMovedCutKeys;
  };
  return visible.slice({move(tiles.begin), is_last ? visible.size() : move(tiles.end)});
}

}  // namespace splitcore
