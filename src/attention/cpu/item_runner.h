#pragma once

#include "attention/cpu/dot_strip.h"
#include "attention/cpu/driver.h"
#include "attention/cpu/item_prefetch.h"
#include "attention/cpu/token_block_products.h"

namespace splitcore {

// Runs items on one thread, in that thread's scratch memory. It chooses the driver for each item,
// and delivers the item's rows to the output, or to the workspace if the block is split.
//
// The kernels sum in float32, whose error grows with the number of terms. So a long item is cut
// into segments, whose results are merged in float64. An item that is a whole batch-invariant block
// is first cut into its `FixedParts`. The runner merges them exactly as if they had run on several
// workers, but they take no room in the workspace.
class ItemRunner {
 public:
  // `merged_rows` is the greatest `rows_to_merge` of the items that this runner will be given.
  ItemRunner(Arena& arena, const Tiling& tiling, int merged_rows);

  // How many `MergedRow`s the item needs: one for each of its rows if it may have several segments
  // or parts, and otherwise none.
  static int rows_to_merge(const Tiling& tiling, const Item& item);

  // `next` is the item that the thread will probably run after this one, or null.
  void run(const RunContext& run, const Item& item, const Item* next, CutRule cut_rule,
           StopCheck& stop);

 private:
  // Room for a `MergedRow` for each of a block's rows.
  struct MergedRows {
    MergedRows(Arena& arena, int count, int width);

    MergedRow* rows;
    double* sums;
  };

  // The item that is being run.
  struct Job {
    const RunContext& run;
    const Item& item;
    KeySet keys;  // The item's keys in this run. In the functions below, tile 0 starts with them.
    int tile_keys;
    Driver& driver;
    StopCheck& stop;
  };

  void attend_item(const Job& job);
  // Each of these calls take(block row, QueryRow, RowResult) with every row's result over `tiles`.
  // Once `job.stop` has stopped, they do not call `take`.
  template <class Take>
  void attend_part(const Job& job, Range tiles, const Take& take);
  template <class Take>
  void attend_segment(const Job& job, Range tiles, const Take& take);
  // Calls attend_pieces(add), which must pass the results of its segments or parts to `add` in key
  // order. Merges those results, and passes each merged row to `take`.
  template <class Attend, class Take>
  void merge_pieces(const Job& job, const MergedRows& merged, const Attend& attend_pieces,
                    const Take& take);
  bool accumulate_segment(const Job& job, const KeySet& keys);

  DriverScratch scratch_;
  RepairPass repair_;
  DotStrip dot_strip_;
  ItemPrefetch item_prefetch_;
  TokenBlockProducts token_blocks_;
  int width_;              // V's width, rounded up to whole vectors.
  MergedRows part_rows_;   // For merging the segments of a part.
  MergedRows block_rows_;  // For merging the fixed parts of a block.
  float* merged_values_;   // One merged row, rounded to float32.
};

}  // namespace splitcore
