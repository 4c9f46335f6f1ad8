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
        iterations_(iterations),
        into_l1_(ahead.into_l1) {}

  // Prefetches one iteration's chunks: on average, chunks_ / iterations_ of them.
  SPLITCORE_INLINE void advance() {
    for (credit_ += chunks_; credit_ >= iterations_; credit_ -= iterations_) {
      if (into_l1_) {
        prefetch_chunk<kIntoL1>();
      } else {
        prefetch_chunk<kIntoL2>();
      }
      const int64_t* const rest = next_ + 1;
      next_ = after_;
      after_ = rest;
    }
  }

 private:
  // The localities that __builtin_prefetch takes.
  static constexpr int kIntoL1 = 3;
  static constexpr int kIntoL2 = 2;

  template <int kLocality>
  SPLITCORE_INLINE void prefetch_chunk() const {
    SPLITCORE_UNROLL
    for (int offset = 0; offset < kPrefetchChunkBytes; offset += 64) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      __builtin_prefetch(reinterpret_cast<const void*>(*next_ + offset), /*rw=*/0, kLocality);
    }
  }

  // The two lists of addresses, which swap places after each chunk.
  const int64_t* next_;
  const int64_t* after_;
  int chunks_;
  int iterations_;
  bool into_l1_;
  int credit_ = 0;
};

}  // namespace
}  // namespace splitcore
