#pragma once

#include "cpu/segment_runner.h"

namespace splitcore {

// One thread's scratch memory, and the loop that takes an item from its keys to its results.
//
// The kernels sum in float32, whose error grows with the number of terms. So a long item is cut
// into segments, whose results are merged in float64. A batch-invariant block that one worker has
// whole is first cut into its fixed parts. They are merged here exactly as they would be after
// running on several workers, but take no room in the workspace.
class ItemRunner {
 public:
  // `merged_rows` is the greatest `rows_to_merge` of the items that it will run.
  ItemRunner(Arena& arena, const Tiling& tiling, int merged_rows);

  // The item's rows if it has several segments or parts, and else 0.
  static int rows_to_merge(const Tiling& tiling, const Item& item);

  void run(const RunContext& run, const Item& item, StopCheck& stop);

 private:
  // Room for a `MergedRow` for each of a block's rows.
  struct MergedRows {
    MergedRows(Arena& arena, int count, int width);

    MergedRow* rows;
    double* totals;
  };

  // Each of these calls take(block row, QueryRow, RowResult) for every row of the block.
  template <class Take>
  void attend_part(const RunContext& run, Range tiles, StopCheck& stop, const Take& take);
  // `attend_pieces(add)` gives each piece's results to `add`, in key order.
  template <class Attend, class Take>
  void merge_pieces(const RunContext& run, const MergedRows& merged, const StopCheck& stop,
                    const Attend& attend_pieces, const Take& take);

  SegmentRunner segments_;
  int width_;  // Of V, in whole vectors.
  MergedRows part_rows_;
  MergedRows block_rows_;
  float* values_;  // One merged row, on its way out.
};

}  // namespace splitcore
