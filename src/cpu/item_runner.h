#pragma once

#include <span>

#include "cpu/key_tile.h"
#include "cpu/non_finite_values.h"
#include "cpu/panel.h"
#include "cpu/run_context.h"
#include "cpu/tile_mask.h"
#include "plan/schedule.h"

namespace splitcore {

// One thread's scratch memory, and the loop that takes an item through its tiles.
class ItemRunner {
 public:
  ItemRunner(Arena& arena, const Tiling& tiling);

  void run(const RunContext& run, const Item& item);

 private:
  void lay_out_panels(const RunContext& run);
  void pack_queries(const RunContext& run, const Panel& panel);
  void sweep(const RunContext& run, Range tiles);
  void attend_tile(const RunContext& run, const TilePlace& place, const TilePlace& next);
  void attend(const RunContext& run, Panel& panel);
  void finish(const RunContext& run, const Item& item);

  KeyTile keys_;
  KeyTile values_;
  PrefetchList prefetch_;
  TileMask mask_;
  NonFiniteValues non_finite_;
  Panel* panel_storage_;
  float* queries_;
  float* totals_;
  float* scores_;  // [tile keys][panel rows]
  int pitch_;
  float* staged_rows_;  // [panel rows][pitch]: queries on their way in, totals on their way out.

  RowBlock block_;
  std::span<Panel> panels_;  // Head by head.
  int64_t totals_in_use_ = 0;
  bool met_partial_tile_ = false;
  bool careful_ = false;  // See NonFiniteValues.
};

}  // namespace splitcore
