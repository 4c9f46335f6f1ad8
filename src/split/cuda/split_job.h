// The argument of the split kernels. They see the input as rows of bytes, and each piece as a range
// of columns.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/integers.h"
#include "split/fused_axes.h"

namespace splitcore::cuda {

// One output. It takes the bytes of each row from its `edge` up to the next piece's.
struct SplitPiece {
  int64_t edge;
  std::byte* out;
};

// The most bytes and the most rows in a tile.
inline constexpr int kSplitTileBytes = 16384;
inline constexpr int kSplitTileRows = 1024;
// How many units one thread of the direct kernel loads before it stores them.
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
  // The size of a unit, which is what a thread copies at once. It is a power of two up to 16, and
  // every address is a multiple of it.
  int32_t unit_bytes = 0;

  // The size of the tiles that the tiled kernel passes through shared memory. Both are 0 for the
  // direct kernel.
  int32_t tile_rows = 0;
  int32_t tile_bytes = 0;
  bool loads_vectors = false;  // Whether a tile's rows can be loaded 16 bytes at a time.

  int32_t pieces;
  // The table of pieces, with one more entry for the end of the row. The table lies in `few` if it
  // fits, and otherwise in GPU memory at `many`.
  SplitPiece few[kFewPieces + 1] = {};
  const SplitPiece* many = nullptr;

  SPLITCORE_HOST_DEVICE int64_t tiles_across() const { return ceil_div(row_bytes, tile_bytes); }
  SPLITCORE_HOST_DEVICE int64_t tiles() const { return ceil_div(rows, tile_rows) * tiles_across(); }
};

}  // namespace splitcore::cuda
