#pragma once

#include <cstdint>

namespace splitcore {

// Size and cost of the tiles of one kind of kernel. Costs are nanoseconds on one worker.
struct TileModel {
  int keys = 0;
  int row_multiple = 1;  // Rows are padded to this.
  double pair_ns = 0;    // For each visible pair of a row and a key.
  double key_ns = 0;     // For each key of each KV head, whatever the rows.
};

// A machine, as it runs one problem's widths and dtype.
struct MachineModel {
  int workers = 1;

  int decode_rows = 0;  // A sequence with at most this many rows for each KV head runs `decode`.
  int panel_rows = 1;   // Row blocks are cut at multiples of this ...
  int block_rows = 1;   // ... and hold at most this many rows, over all of their heads.
  int block_heads = 1;  // The most KV heads in a narrow block.
  TileModel prefill;
  TileModel decode;

  double masked_pair_ns = 0;  // Extra, for each pair in a partial tile.
  double item_ns = 0;         // Starting and ending an item ...
  double item_row_ns = 0;     // ... and each of its rows.
  double merge_ns = 0;        // Storing and merging one part of a split block ...
  double merge_row_ns = 0;    // ... and each of its rows.
  double min_share_ns = 1;    // Less work than this is not worth waking a worker for.

  // Whether a worker that has a whole batch-invariant block merges the block's parts by itself.
  bool merges_own_parts = false;

  const TileModel& tiles(bool is_decode) const { return is_decode ? decode : prefill; }
};

}  // namespace splitcore
