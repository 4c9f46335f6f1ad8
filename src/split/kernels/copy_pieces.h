// The split kernels that every instruction set has. kernel_table.h says what each one assumes.
#pragma once

#include "split/kernels/copy.h"

namespace splitcore {
namespace {

// One row of one piece, or as much of it as lies in a SplitBlock.
struct PieceRow {
  const std::byte* from;
  std::byte* to;
  int64_t bytes;
  // True if the same call also copies the output bytes just before this row (`follows`), or just
  // after it (`continues`). Those belong to the piece's previous or next row.
  bool follows;
  bool continues;
};

// Calls visit(PieceRow) for each piece of each row of `block`, in the order of the input.
template <class Visit>
SPLITCORE_INLINE void for_each_piece_row(SplitBlock block, const Visit& visit) {
  for (int64_t row = 0; row < block.rows; ++row) {
    for (int64_t piece = 0; piece < block.pieces; ++piece) {
      const int64_t left = block.edges[piece];
      const int64_t right = block.edges[piece + 1];
      const int64_t begin = left < block.begin ? block.begin : left;
      const int64_t end = right > block.end ? block.end : right;
      const bool whole = end - begin == right - left;
      visit(PieceRow{
          .from = block.from + row * block.pitch + (begin - block.begin),
          .to = block.outputs[piece] + (block.first_row + row) * (right - left) + (begin - left),
          .bytes = end - begin,
          .follows = whole && row > 0,
          .continues = whole && row + 1 < block.rows});
    }
  }
}

inline void copy_rows(const SplitBlock& block) noexcept {
  for_each_piece_row(block, [](const PieceRow& piece_row) {
    copy_run(piece_row.from, piece_row.to, piece_row.bytes);
  });
}

// Copies `rows` rows of `width` bytes, which lie `pitch` apart, to dense rows at `to`. There must
// be at least one row.
//
// A row of up to a line is copied by one move of the next power of two, and the next row overwrites
// the excess. The last row is copied exactly, so nothing past either array is touched.
SPLITCORE_INLINE void compact_rows(const std::byte* from, int64_t pitch, std::byte* to,
                                   int64_t width, int64_t rows) {
  if (width > kLineBytes) {
    for (int64_t row = 0; row < rows; ++row)
      move_lines(from + row * pitch, to + row * width, width);
    return;
  }
  with_size_class(width, [&]<int64_t kBytes> {
    const std::byte* source = from;
    std::byte* target = to;
    const int64_t source_pitch = pitch;
    const int64_t target_pitch = width;
#pragma GCC unroll 4
    for (int64_t left = rows - 1; left > 0; --left) {
      move_bytes<kBytes>(source, target);
      source += source_pitch;
      target += target_pitch;
    }
    move_both_ends<kBytes>(source, target, target_pitch);
  });
}

// Copies all the rows of one piece with kCompactRows, then those of the next piece, and so on.
template <auto kCompactRows>
void copy_tile(const SplitBlock& block) noexcept {
  const SplitBlock tile = block;  // A local copy, which no store of bytes can alias.
  for (int64_t piece = 0; piece < tile.pieces; ++piece) {
    const int64_t width = tile.edges[piece + 1] - tile.edges[piece];
    kCompactRows(tile.from + (tile.edges[piece] - tile.begin), tile.pitch,
                 tile.outputs[piece] + tile.first_row * width, width, tile.rows);
  }
}

// Separates dense rows of kPieces Elements into one output for each. The strides are constants, so
// compilers vectorise the loop into shuffles, or into NEON's ld2 to ld4.
template <class Element, int kPieces>
void shuffle_rows(const SplitBlock& block) noexcept {
  constexpr int64_t kBytes = sizeof(Element);
  const std::byte* const from = block.from;
  const int64_t rows = block.rows;
  std::byte* to[kPieces];
  for (int piece = 0; piece < kPieces; ++piece) {
    to[piece] = block.outputs[piece] + block.first_row * kBytes;
  }
#ifdef __clang__
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int64_t row = 0; row < rows; ++row) {
    SPLITCORE_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      store_as(to[piece] + row * kBytes, load_as<Element>(from + (row * kPieces + piece) * kBytes));
    }
  }
}

template <int kPieces>
constexpr void add_shuffles(SplitKernels& kernels) {
  SplitKernel* const by_size = kernels.shuffle[kPieces - 2];
  by_size[0] = shuffle_rows<uint8_t, kPieces>;
  by_size[1] = shuffle_rows<uint16_t, kPieces>;
  by_size[2] = shuffle_rows<uint32_t, kPieces>;
  by_size[3] = shuffle_rows<uint64_t, kPieces>;
  if constexpr (kPieces < kMaxShuffledPieces) add_shuffles<kPieces + 1>(kernels);
}

constexpr SplitKernels make_split_kernels() {
  SplitKernels kernels{};
  kernels.copy_rows = copy_rows;
  kernels.stream_rows = copy_rows;
  kernels.copy_tile = copy_tile<compact_rows>;
  add_shuffles<2>(kernels);
  kernels.copy_grid = copy_grid;
  return kernels;
}

}  // namespace
}  // namespace splitcore
