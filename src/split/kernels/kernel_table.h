// The part of the kernel table that `split` uses. Like the table, it is data and no functions.
#pragma once

#include <cstddef>
#include <cstdint>

namespace splitcore {

inline constexpr int kMaxShuffledPieces = 4;
inline constexpr int kShuffledSizes = 4;  // Of 1, 2, 4 and 8 bytes.
inline constexpr int kMaxShuffledBytes = 1 << (kShuffledSizes - 1);

// Some rows of some neighbouring pieces. Columns and pitches count bytes.
struct SplitBlock {
  const std::byte* from;  // Column `begin` of the first row.
  int64_t pitch;
  int64_t first_row;
  int64_t rows;
  int64_t begin;
  int64_t end;
  int64_t pieces;
  const int64_t* edges;       // [pieces + 1] columns
  std::byte* const* outputs;  // [pieces], each at its row 0
};

struct CopyAxis {
  int64_t count;
  int64_t from_stride_bytes;
  int64_t to_stride_bytes;
};

using SplitKernel = void (*)(const SplitBlock& block) noexcept;

struct SplitKernels {
  // These two take any pitch, and columns that begin or end inside a piece.
  SplitKernel copy_rows;
  SplitKernel stream_rows;  // Writes past the cache, if the instruction set can.
  // Takes whole pieces and a positive pitch, and may read the bytes between the rows.
  SplitKernel copy_tile;
  // [pieces - 2][log2 of a piece's bytes]. The rows must touch.
  SplitKernel shuffle[kMaxShuffledPieces - 1][kShuffledSizes];
  // Null, or forms of those two that write past the cache. They take any number of touching rows.
  SplitKernel stream_tiles;
  void (*stream_shuffled)(const SplitBlock& block, SplitKernel shuffle);
  // Copies outer.count * inner.count runs of `run_bytes`.
  void (*copy_grid)(const std::byte* from, std::byte* to, CopyAxis outer, CopyAxis inner,
                    int64_t run_bytes);
};

extern const SplitKernels kPortableSplit;
extern const SplitKernels kAvx2Split;
extern const SplitKernels kAvx512Split;
extern const SplitKernels kNeonSplit;

}  // namespace splitcore
