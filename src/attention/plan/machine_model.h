#pragma once

#include <cstdint>

namespace splitcore {

// The size and cost of the tiles of the prefill kernels, or of the decode kernels.
struct TileModel {
  int keys = 0;
  int row_multiple = 1;    // The kernels pad a block's rows to a multiple of this.
  double pair_ns = 0;      // For each visible pair of a row and a key.
  double key_ns = 0;       // For each key of each KV head, however many rows there are.
  bool pads_keys = false;  // True if a tile of fewer keys costs as much as a whole one.
};

// All that the planner knows of a machine, as it runs one head shape. Costs are nanoseconds on one
// worker.
struct MachineModel {
  int workers = 1;

  // A sequence with at most this many rows for each KV head runs on the decode kernels.
  int decode_rows = 0;
  int panel_rows = 1;   // Row blocks are cut at multiples of this.
  int block_rows = 1;   // The most rows in a block, over all of its heads.
  int block_heads = 1;  // The most KV heads in a block, if each has few rows.
  TileModel prefill;
  TileModel decode;

  double masked_pair_ns = 0;  // Added for each pair in a tile that the mask cuts through.
  // Starting and ending an item costs item_ns, plus item_row_ns for each of its rows.
  double item_ns = 0;
  double item_row_ns = 0;
  // Storing and merging one part of a split block costs merge_ns, plus merge_row_ns for each row.
  double merge_ns = 0;
  double merge_row_ns = 0;
  double min_share_ns = 1;  // Less work than this is not worth waking a worker for.

  // Whether a worker that has a whole batch-invariant block merges the block's parts by itself.
  bool merges_own_parts = false;
  // How many rows of partial results `subdivide_share` may add to one share. It is 0 on a machine
  // whose workers do not take over each other's items.
  int spare_partial_rows = 0;

  const TileModel& tiles(bool is_decode) const { return is_decode ? decode : prefill; }
};

}  // namespace splitcore
