#pragma once

#include "cpu/block_panels.h"
#include "cpu/key_tile.h"
#include "cpu/large_values.h"
#include "cpu/non_finite_values.h"
#include "cpu/packed_tile.h"
#include "cpu/run_context.h"
#include "cpu/tile_mask.h"
#include "cpu/unseen_keys.h"
#include "runtime/stop_check.h"

namespace splitcore {

// The loop that takes a row block through a segment of its tiles, and that loop's scratch memory.
// A segment has at most `Tiling::segment_tiles` tiles.
class SegmentRunner {
 public:
  SegmentRunner(Arena& arena, const Tiling& tiling);

  // Packs the block's queries. `visible` holds the keys that its tiles count.
  void start_block(const RunContext& run, const RowBlock& block, const KeySet& visible);
  const RowBlock& block() const { return block_; }

  // Calls take(block row, QueryRow, RowResult) with each row's result over these tiles alone.
  // After the call has been told to stop, it gives no results.
  template <class Take>
  void attend(const RunContext& run, Range tiles, StopCheck& stop, const Take& take) {
    if (!accumulate_segment(run, tiles, stop)) return;
    for (const Panel& panel : panels_.all()) {
      float* totals = panels_.unpack(run, panel);
      for (int index = 0; index < panel.used_rows; ++index, totals += panels_.pitch()) {
        const SoftmaxState state{panel.softmax.max[index], panel.softmax.sum[index]};
        RowResult result{state, totals, state.normaliser()};
        const int row = panel.first_block_row + index;
        if (scales_weights_) large_values_.restore(row, result);
        if (nan_safe_pass_) non_finite_.add_to(row, totals);
        take(row, panel.rows[index], result);
      }
    }
  }

 private:
  bool accumulate_segment(const RunContext& run, Range tiles, StopCheck& stop);
  void accumulate_tiles(const RunContext& run, Range tiles, StopCheck& stop);
  void prefetch(const TilePlace& current, const TilePlace& next);
  void attend_tile(const RunContext& run, const TilePlace& place);
  void attend_panel(const RunContext& run, Panel& panel);
  void score(const RunContext& run, const Panel& panel, Range keys);
  void accumulate(Panel& panel, Range keys);

  BlockPanels panels_;
  KeyTile keys_;
  KeyTile values_;
  float* scores_;  // [tile keys][panel rows]
  PrefetchList prefetch_;
  TileMask mask_;
  KeyTile extra_keys_;
  NonFiniteValues non_finite_;
  LargeValues large_values_;
  PackedTile packed_;

  RowBlock block_;
  KeySet visible_;
  const PackedKernels* packed_kernels_ = nullptr;
  int step_keys_ = 0;
  bool step_is_packed_ = false;      // Whether the current step's products use `packed_kernels_`.
  bool blanks_unseen_keys_ = false;  // See `blank_unseen_keys`.
  bool nan_safe_pass_ = false;       // See NonFiniteValues.
  bool scales_weights_ = false;      // See LargeValues.
};

}  // namespace splitcore
