// The split kernels of one instruction set, as cpu/run_split.cpp calls them. They never throw or
// allocate. They see the input as rows of bytes, and each piece as a range of columns. A piece's
// output is dense: its pitch is the piece's width.
//
// This header is compiled with each instruction set's flags, so it must not define a function that
// the linker could see: see simd/simd.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace splitcore {

inline constexpr int kMaxShuffledPieces = 4;
inline constexpr int kShuffledSizes = 4;  // Pieces that are 1, 2, 4 or 8 bytes wide.
inline constexpr int kMaxShuffledBytes = 1 << (kShuffledSizes - 1);

// The rectangle of the input that one kernel call copies: `rows` rows from `first_row` on, by the
// columns [begin, end), which meet `pieces` neighbouring pieces. Columns and pitches count bytes.
struct SplitBlock {
  const std::byte* from;  // The address of column `begin` in row `first_row`.
  int64_t pitch;
  int64_t first_row;
  int64_t rows;
  int64_t begin;
  int64_t end;
  int64_t pieces;
  const int64_t* edges;       // Piece i has the columns [edges[i], edges[i + 1]).
  std::byte* const* outputs;  // The address of row 0 of each piece's output.
};

// One loop of a strided copy: its length, and its strides in the source and the destination.
struct CopyAxis {
  int64_t count;
  int64_t from_stride_bytes;
  int64_t to_stride_bytes;
};

using SplitKernel = void (*)(const SplitBlock& block) noexcept;

struct SplitKernels {
  // These two copy row by row. They take any pitch, and columns that begin or end inside a piece.
  SplitKernel copy_rows;
  SplitKernel stream_rows;  // Its stores bypass the cache, if the instruction set can do that.
  // Copies piece by piece from a tile: a rectangle small enough to stay in the cache meanwhile. It
  // needs whole pieces and a positive pitch, and may read the bytes between the rows.
  SplitKernel copy_tile;
  // These separate a few equal pieces in registers, and are indexed by [pieces - 2][log2 of a
  // piece's width]. They need whole rows with no gap between them.
  SplitKernel shuffle[kMaxShuffledPieces - 1][kShuffledSizes];
  // Forms of `copy_tile` and `shuffle` whose stores bypass the cache, or null. They take any number
  // of whole rows with no gap between them, and divide those into tiles themselves.
  SplitKernel stream_tiles;
  void (*stream_shuffled)(const SplitBlock& block, SplitKernel shuffle);
  // Copies outer.count * inner.count runs of `run_bytes` bytes each, at any strides.
  void (*copy_grid)(const std::byte* from, std::byte* to, CopyAxis outer, CopyAxis inner,
                    int64_t run_bytes);
};

extern const SplitKernels kPortableSplit;
extern const SplitKernels kAvx2Split;
extern const SplitKernels kAvx512Split;
extern const SplitKernels kNeonSplit;

}  // namespace splitcore
