#pragma once

#include <array>

#include "attention/cpu/block_panels.h"
#include "attention/cpu/run_context.h"
#include "runtime/arena.h"

namespace splitcore {

// The band, the tree and the dense masks, over one panel's part of a tile.
class StripMask {
 public:
  StripMask(Arena& arena, const Tiling& tiling);

  // `keys` lie within what the panel's band lets any row see.
  Visibility classify(const RunContext& run, const Panel& panel, Range keys);
  // Applies the masks of the partial tile that was last classified.
  void apply(const RunContext& run, const Panel& panel, Range keys, float* scores);

 private:
  struct DensePart {
    const RowArray* array;
    std::array<int64_t, kMaxPanelRows> offsets_bytes;  // Of each row's entry for the first key.

    RowList rows(const Panel& panel, Range keys) const {
      return {array->data, panel.kernels->rows, static_cast<int>(keys.size()), 0,
              offsets_bytes.data()};
    }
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
