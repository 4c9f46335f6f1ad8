#pragma once

#include "attention/kernels/kernel_table.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// Spreads the prefetches of a `Lookahead` evenly over the iterations of a kernel's loop. In one
// burst they would fill the cache's miss buffers, and the arithmetic would wait for memory.
class Prefetcher {
 public:
  // `advance` must be called at most `iterations` times.
  Prefetcher(const Lookahead& ahead, int iterations)
      : next_(ahead.addresses),
        after_(ahead.other_addresses),
        chunks_(ahead.chunks),
        iterations_(iterations) {}

  // Prefetches one iteration's chunks into L2: on average, chunks_ / iterations_ of them.
  SPLITCORE_INLINE void advance() {
    for (credit_ += chunks_; credit_ >= iterations_; credit_ -= iterations_) {
      SPLITCORE_UNROLL
      for (int offset = 0; offset < kPrefetchChunkBytes; offset += 64) {
        // NOLINTNEXTLINE(performance-no-int-to-ptr)
        __builtin_prefetch(reinterpret_cast<const void*>(*next_ + offset), /*rw=*/0, /*to L2*/ 2);
      }
      const int64_t* const rest = next_ + 1;
      next_ = after_;
      after_ = rest;
    }
  }

 private:
  // The two lists of addresses, which swap places after each chunk.
  const int64_t* next_;
  const int64_t* after_;
  int chunks_;
  int iterations_;
  int credit_ = 0;
};

}  // namespace
}  // namespace splitcore
