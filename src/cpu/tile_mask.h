#pragma once

#include <array>

#include "cpu/block_panels.h"
#include "cpu/run_context.h"
#include "runtime/arena.h"

namespace splitcore {

// The band, the tree and the dense masks, over one panel's part of a tile.
class TileMask {
 public:
  TileMask(Arena& arena, const Tiling& tiling);

  // `keys` lie within what the panel's band lets any row see.
  TileClass classify(const RunContext& run, const Panel& panel, Range keys);
  // Applies the masks of the partial tile that was last classified.
  void apply(const RunContext& run, const Panel& panel, Range keys, float* scores);

 private:
  struct DensePart {
    const RowArray* array;
    std::array<const std::byte*, kMaxPanelRows> starts;
  };

  // Notes the mask if it changes some of the tile; false if it hides all of it.
  bool add_dense(const RunContext& run, const RowArray& array, const Panel& panel, Range keys);

  int pitch_;
  float* staged_;  // [panel rows][pitch]
  std::array<DensePart, 2> dense_;
  int dense_count_ = 0;
  bool meets_tree_ = false;
};

}  // namespace splitcore
