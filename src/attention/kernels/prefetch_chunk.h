// The kernels include this too, so its function is always inlined: see simd/simd.h.
#pragma once

#include "attention/kernels/kernel_table.h"

namespace splitcore {

// Prefetches kPrefetchChunkBytes into L1, or only as far as L2.
[[gnu::always_inline]] inline void prefetch_chunk(int64_t address, bool into_l1) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const auto* const chunk = reinterpret_cast<const std::byte*>(address);
  if (into_l1) {
    for (int at = 0; at < kPrefetchChunkBytes; at += 64) __builtin_prefetch(chunk + at, 0, 3);
  } else {
    for (int at = 0; at < kPrefetchChunkBytes; at += 64) __builtin_prefetch(chunk + at, 0, 2);
  }
}

}  // namespace splitcore
