// A faster copy for rows that are a few bytes long. The instruction set must have `shuffle_bytes`.
#pragma once

#include "split/kernels/copy_pieces.h"

namespace splitcore {
namespace {

// Does the same as compact_rows. If 16 bytes of the input hold several of the piece's rows, one
// byte shuffle compacts them all.
SPLITCORE_INLINE void compact_short_rows(const std::byte* from, int64_t pitch, std::byte* to,
                                         int64_t width, int64_t rows) {
  constexpr int64_t kBytes = sizeof(SixteenBytes);
  int64_t row = 0;
  if (pitch + width <= kBytes) {
    const int64_t rows_per_shuffle = (kBytes - width) / pitch + 1;
    uint8_t sources[kBytes] = {};
    uint8_t* next = sources;
    for (int64_t first = 0; first + width <= kBytes; first += pitch) {
      for (int64_t at = first; at < first + width; ++at) *next++ = static_cast<uint8_t>(at);
    }
    const auto order = load_as<SixteenBytes>(sources);
    // Each store writes 16 bytes, which may be more than its rows. Stop early enough that the
    // excess falls on later rows, and that at least one row is left for compact_rows.
    const int64_t end = rows - kBytes / width;
#pragma GCC unroll 4
    for (; row < end; row += rows_per_shuffle) {
      store_as(to + row * width, shuffle_bytes(load_as<SixteenBytes>(from + row * pitch), order));
    }
  }
  compact_rows(from + row * pitch, pitch, to + row * width, width, rows - row);
}

}  // namespace
}  // namespace splitcore
