// The split kernels for outputs that are too large for the cache. To stream is to write with
// non-temporal stores, which bypass the cache, and these kernels stream only whole, aligned cache
// lines. The instruction set must have `stream`.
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

// Streams each line that starts in [to, to + bytes). It leaves out the bytes before the first line
// boundary, and may read and write up to kLineBytes - 1 bytes past the end.
SPLITCORE_INLINE void stream_lines(const std::byte* from, std::byte* to, int64_t bytes) {
  for (int64_t at = bytes_to_line(to); at < bytes; at += kLineBytes)
    stream_line(from + at, to + at);
}

// Copies one row of a piece, and streams its whole lines. A line that straddles two rows of the
// output is put together and streamed with the first of them. `pitch` is the input's.
SPLITCORE_INLINE void stream_piece_row(const PieceRow& piece_row, int64_t pitch) {
  // The prefetch distance, tuned on shapes around the `qkv` benchmark on Zen 3.
  constexpr int64_t kAheadBytes = 16 << 10;
  const auto [from, to, bytes, follows, continues] = piece_row;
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
  for_each_piece_row(block,
                     [pitch](const PieceRow& piece_row) { stream_piece_row(piece_row, pitch); });
  fence_streams();
}

// The most rows of a piece that one line can hold, since a piece is at least one byte wide.
constexpr int64_t kSeamRows = kLineBytes;

// Divides `block` into tiles of `tile_rows` rows, and calls stream_tile on each. `stream_tile` must
// stream the output lines that start within its tile, and may read up to kSeamRows later rows to
// complete them. `copy` then writes what is left with ordinary stores: the first rows and the last.
template <class StreamTile>
SPLITCORE_INLINE void stream_by_tiles(const SplitBlock& block, int64_t tile_rows, SplitKernel copy,
                                      const StreamTile& stream_tile) {
  const auto tile_at = [block](int64_t first, int64_t rows) {
    SplitBlock tile = block;
    tile.from += first * block.pitch;
    tile.first_row += first;
    tile.rows = rows;
    return tile;
  };
  int64_t row = 0;
  for (; row + tile_rows + kSeamRows <= block.rows; row += tile_rows) {
    stream_tile(tile_at(row, tile_rows));
  }
  fence_streams();
  if (row > 0) copy(tile_at(0, kSeamRows));
  copy(tile_at(row, block.rows - row));
}

// The streaming form of `copy_tile`. A piece narrower than a line is compacted into a buffer, and
// streamed from there. Wider pieces are streamed straight from the input.
inline void stream_tiles(const SplitBlock& block) noexcept {
  // These are tuned on shapes around the `features` benchmark on Zen 3.
  constexpr int64_t kTileBytes = 8 << 10;
  constexpr int64_t kMinRows = 32;
  const int64_t rows = kTileBytes / block.pitch > kMinRows ? kTileBytes / block.pitch : kMinRows;
  stream_by_tiles(block, rows, copy_tile<compact_short_rows>, [](const SplitBlock tile) {
    alignas(kLineBytes) std::byte buffer[kTileBytes + 2 * kLineBytes];
    // Prefetch two tiles ahead, since this tile already reads into the next.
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
          stream_piece_row({from + row * tile.pitch, to + row * width, width, true, true},
                           tile.pitch);
        }
        continue;
      }
      const int64_t bytes = tile.rows * width;
      const int64_t first = bytes_to_line(to) / width;
      const int64_t end = tile.rows + (bytes_to_line(to + bytes) + width - 1) / width;
      if (end == first) continue;
      compact_short_rows(from + first * tile.pitch, tile.pitch, buffer + first * width, width,
                         end - first);
      stream_lines(buffer, to, bytes);
    }
  });
}

// The streaming form of `shuffle`. It runs `shuffle` on each tile, and on one more line's worth of
// rows, into a buffer for each piece. It then streams the buffers.
inline void stream_shuffled(const SplitBlock& block, SplitKernel shuffle) noexcept {
  // These are tuned on shapes around the `xyz` benchmark on Zen 3.
  constexpr int64_t kPieceBytes = 512;
  constexpr int64_t kAheadBytes = 2048;
  const int64_t width = block.edges[1];
  const int64_t line_rows = kLineBytes / width;
  alignas(kLineBytes) std::byte buffer[kMaxShuffledPieces][kPieceBytes + kLineBytes];
  std::byte* outputs[kMaxShuffledPieces];
  for (int piece = 0; piece < kMaxShuffledPieces; ++piece) outputs[piece] = buffer[piece];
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
      stream_lines(buffer[piece], tile.outputs[piece] + tile.first_row * width, kPieceBytes);
    }
  });
}

constexpr SplitKernels make_x86_split_kernels() {
  SplitKernels kernels = make_split_kernels();
  kernels.copy_tile = copy_tile<compact_short_rows>;
  kernels.stream_rows = stream_rows;
  kernels.stream_tiles = stream_tiles;
  kernels.stream_shuffled = stream_shuffled;
  return kernels;
}

}  // namespace
}  // namespace splitcore
