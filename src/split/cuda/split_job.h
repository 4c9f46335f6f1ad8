#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integers.h"
#include "split/fused_axes.h"

namespace splitcore::cuda {

// A piece has the bytes of each row from `edge` to the next entry's.
struct SplitPiece {
  int64_t edge;
  std::byte* out;
};

// The most in a tile.
inline constexpr int kSplitTileBytes = 16384;
inline constexpr int kSplitTileRows = 1024;
// The units that one thread of the direct kernel has in flight.
inline constexpr int kSplitUnitsPerThread = 4;

struct SplitJob {
  static constexpr int kFewPieces = 128;

  const std::byte* x;
  FusedAxes row_axes;
  FusedAxes column_axes;
  int64_t element_bytes;
  bool has_dense_rows = false;
  int64_t rows;
  int64_t row_bytes;
  // What a thread copies at once: a power of two up to 16, which every address is a multiple of.
  int32_t unit_bytes = 0;

  // Zero for the direct kernel. Otherwise blocks pass tiles of this size through shared memory.
  int32_t tile_rows = 0;
  int32_t tile_bytes = 0;
  bool loads_vectors = false;  // Whether a tile's rows can be loaded 16 bytes at a time.

  int32_t pieces;
  // One entry for each piece and one for the end of the row, here if they fit.
  SplitPiece few[kFewPieces + 1] = {};
  const SplitPiece* many = nullptr;

  SPLITCORE_HOST_DEVICE int64_t tiles_across() const { return ceil_div(row_bytes, tile_bytes); }
  SPLITCORE_HOST_DEVICE int64_t tiles() const { return ceil_div(rows, tile_rows) * tiles_across(); }
};

}  // namespace splitcore::cuda
