// Split of rows that are a few bytes long. For instruction sets that have `shuffle_bytes`.
#pragma once

#include "split/kernels/copy_pieces.h"

namespace splitcore {
namespace {

// As pack_rows. Where 16 bytes hold several rows, one shuffle packs them all.
SPLITCORE_INLINE void pack_short_rows(const std::byte* from, int64_t pitch, std::byte* to,
                                      int64_t width, int64_t rows) {
  constexpr int64_t kBytes = sizeof(SixteenBytes);
  int64_t row = 0;
  if (pitch + width <= kBytes) {
    const int64_t step = (kBytes - width) / pitch + 1;
    uint8_t sources[kBytes] = {};
    uint8_t* next = sources;
    for (int64_t first = 0; first + width <= kBytes; first += pitch) {
      for (int64_t at = first; at < first + width; ++at) *next++ = static_cast<uint8_t>(at);
    }
    const auto order = load_as<SixteenBytes>(sources);
    // The excess of each store must fall on later rows, and one row must remain.
    const int64_t end = rows - kBytes / width;
#pragma GCC unroll 4
    for (; row < end; row += step) {
      store_as(to + row * width, shuffle_bytes(load_as<SixteenBytes>(from + row * pitch), order));
    }
  }
  pack_rows(from + row * pitch, pitch, to + row * width, width, rows - row);
}

}  // namespace
}  // namespace splitcore
