// Split for outputs that are too large for the cache. For instruction sets that have `stream`.
#pragma once

#include "split/kernels/short_rows.h"

namespace splitcore {
namespace {

SPLITCORE_INLINE void stream_line(const std::byte* from, std::byte* to) {
  SPLITCORE_UNROLL
  for (int64_t at = 0; at < kLineBytes; at += kVectorBytes) {
    stream(to + at, load_as<BitsVec>(from + at));
  }
}

// Writes the lines that start within `bytes` of `to`, so it may go past them by most of a line.
SPLITCORE_INLINE void stream_lines(const std::byte* from, std::byte* to, int64_t bytes) {
  for (int64_t at = bytes_to_line(to); at < bytes; at += kLineBytes)
    stream_line(from + at, to + at);
}

// Only whole lines are streamed. A line that two rows share is written with the first of them.
SPLITCORE_INLINE void stream_segment(const Segment& segment, int64_t pitch) {
  constexpr int64_t kAheadBytes = 16 << 10;  // From sweeps around `qkv` on Zen 3.
  const auto [from, to, bytes, follows, continues] = segment;
  if (bytes < kLineBytes) {
    copy_run(from, to, bytes);
    return;
  }
  int64_t done = bytes_to_line(to);
  if (!follows) copy_run(from, to, done);
  for (; done + kLineBytes <= bytes; done += kLineBytes) {
    prefetch_line(from + done, kAheadBytes);
    stream_line(from + done, to + done);
  }
  const int64_t left = bytes - done;
  if (continues && left > 0) {
    std::byte seam[2 * kLineBytes];
    move_bytes<kLineBytes>(from + bytes - kLineBytes, seam);
    move_bytes<kLineBytes>(from + pitch, seam + kLineBytes);
    stream_line(seam + kLineBytes - left, to + done);
  } else {
    copy_run(from + done, to + done, left);
  }
}

inline void stream_rows(const SplitBlock& block) noexcept {
  const int64_t pitch = block.pitch;
  for_each_segment(block, [pitch](const Segment& segment) { stream_segment(segment, pitch); });
  fence_streams();
}

// A line may hold this many rows of a piece.
constexpr int64_t kSeamRows = kLineBytes;

// Each tile streams the lines that start within it, reading on into later rows to fill the last
// one. Plain copies of the first and last rows write what that leaves out.
template <class StreamTile>
SPLITCORE_INLINE void stream_by_tiles(const SplitBlock& block, int64_t tile_rows, SplitKernel copy,
                                      const StreamTile& stream_tile) {
  const auto part = [block](int64_t first, int64_t rows) {
    SplitBlock tile = block;
    tile.from += first * block.pitch;
    tile.first_row += first;
    tile.rows = rows;
    return tile;
  };
  int64_t row = 0;
  for (; row + tile_rows + kSeamRows <= block.rows; row += tile_rows) {
    stream_tile(part(row, tile_rows));
  }
  fence_streams();
  if (row > 0) copy(part(0, kSeamRows));
  copy(part(row, block.rows - row));
}

inline void stream_tiles(const SplitBlock& block) noexcept {
  // From sweeps around `features` on Zen 3.
  constexpr int64_t kTileBytes = 8 << 10;
  constexpr int64_t kMinRows = 32;
  const int64_t rows = kTileBytes / block.pitch > kMinRows ? kTileBytes / block.pitch : kMinRows;
  stream_by_tiles(block, rows, copy_tile<pack_short_rows>, [](const SplitBlock tile) {
    alignas(kLineBytes) std::byte packed[kTileBytes + 2 * kLineBytes];
    // Two tiles, since this one reads into the next.
    const int64_t ahead_bytes = 2 * tile.rows * tile.pitch;
    int64_t prefetched = 0;
    for (int64_t piece = 0; piece < tile.pieces; ++piece) {
      const int64_t width = tile.edges[piece + 1] - tile.edges[piece];
      const std::byte* const from = tile.from + tile.edges[piece];
      std::byte* const to = tile.outputs[piece] + tile.first_row * width;
      for (; prefetched < tile.edges[piece + 1] * tile.rows; prefetched += kLineBytes) {
        prefetch_line(tile.from + prefetched, ahead_bytes);
      }
      if (width >= kLineBytes) {
        for (int64_t row = 0; row < tile.rows; ++row) {
          stream_segment({from + row * tile.pitch, to + row * width, width, true, true},
                         tile.pitch);
        }
        continue;
      }
      const int64_t bytes = tile.rows * width;
      const int64_t first = bytes_to_line(to) / width;
      const int64_t end = tile.rows + (bytes_to_line(to + bytes) + width - 1) / width;
      if (end == first) continue;
      pack_short_rows(from + first * tile.pitch, tile.pitch, packed + first * width, width,
                      end - first);
      stream_lines(packed, to, bytes);
    }
  });
}

inline void stream_shuffled(const SplitBlock& block, SplitKernel shuffle) noexcept {
  // From sweeps around `xyz` on Zen 3.
  constexpr int64_t kPieceBytes = 512;
  constexpr int64_t kAheadBytes = 2048;
  const int64_t width = block.edges[1];
  const int64_t line_rows = kLineBytes / width;
  alignas(kLineBytes) std::byte packed[kMaxShuffledPieces][kPieceBytes + kLineBytes];
  std::byte* outputs[kMaxShuffledPieces];
  for (int piece = 0; piece < kMaxShuffledPieces; ++piece) outputs[piece] = packed[piece];
  stream_by_tiles(block, kPieceBytes / width, shuffle, [&](const SplitBlock tile) {
    for (int64_t at = 0; at < tile.rows * tile.pitch; at += kLineBytes) {
      prefetch_line(tile.from + at, kAheadBytes);
    }
    SplitBlock longer = tile;
    longer.first_row = 0;
    longer.rows += line_rows;
    longer.outputs = outputs;
    shuffle(longer);
    for (int64_t piece = 0; piece < tile.pieces; ++piece) {
      stream_lines(packed[piece], tile.outputs[piece] + tile.first_row * width, kPieceBytes);
    }
  });
}

constexpr SplitKernels make_x86_split_kernels() {
  SplitKernels kernels = make_split_kernels();
  kernels.copy_tile = copy_tile<pack_short_rows>;
  kernels.stream_rows = stream_rows;
  kernels.stream_tiles = stream_tiles;
  kernels.stream_shuffled = stream_shuffled;
  return kernels;
}

}  // namespace
}  // namespace splitcore
