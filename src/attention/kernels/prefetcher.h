#pragma once

#include "attention/kernels/prefetch_chunk.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// Spreads the prefetches of a `Lookahead` evenly over a kernel's work.
//
// A burst of prefetches fills the cache's miss buffers, and the rest of the burst is then lost. On
// Zen 5, a loop that prefetches 64 lines at a time reads a third slower than one that prefetches 8.
class Prefetcher {
 public:
  // `work` may be in any unit. The kernel must report no more than this much in all.
  Prefetcher(const Lookahead& ahead, int64_t work)
      : next_(ahead.addresses),
        after_(ahead.other_addresses),
        chunks_(ahead.chunks),
        work_(work),
        into_l1_(ahead.into_l1) {}

  // Prefetches the share of the chunks that goes with this much work.
  SPLITCORE_INLINE void advance(int64_t work = 1) {
    for (credit_ += work * chunks_; credit_ >= work_; credit_ -= work_) {
      prefetch_chunk(*next_, into_l1_);
      const int64_t* const rest = next_ + 1;
      next_ = after_;
      after_ = rest;
    }
  }

  // For a kernel whose work is the bytes that it reads. An unrolled loop of kSteps steps, which
  // read kStepBytes each, calls this in each step. Both numbers must be powers of two.
  template <int kSteps, int kStepBytes>
  SPLITCORE_INLINE void before_step(int step) {
    constexpr int kBurstSteps = smaller(kSteps, larger(kBurstBytes / kStepBytes, 1));
    if (step % kBurstSteps == 0) advance(kBurstSteps * kStepBytes);
  }

 private:
  static constexpr int kBurstBytes = 512;

  // The two lists of addresses, which swap places after each chunk.
  const int64_t* next_;
  const int64_t* after_;
  int64_t chunks_;
  int64_t work_;
  bool into_l1_;
  int64_t credit_ = 0;
};

// The inner loop of a prefill kernel, which runs once for each register tile, with its prefetches.
//
// A small panel is usually its block's only one, and has a whole strip to prefetch. So it
// prefetches within the loop. The largest panel does so only before the loop, which then needs
// fewer registers.
template <int kVectors>
class TileLoop {
 public:
  TileLoop(const Lookahead& ahead, int tiles, int count)
      : prefetcher_(ahead,
                    kPrefetchesWithin ? tiles * int64_t{(count + kBlock - 1) / kBlock} : tiles),
        count_(count) {}

  // Calls body(i) for i = 0, kStride, 2 * kStride and so on below `count`.
  template <int kStride = 1, class Body>
  SPLITCORE_INLINE void run(const Body& body) {
    if constexpr (kPrefetchesWithin) {
      int64_t first = 0;
      for (; first + kBlock <= count_; first += kBlock) {
        prefetcher_.advance();
        SPLITCORE_UNROLL
        for (int i = 0; i < kBlock; i += kStride) body(first + i);
      }
      if (first < count_) prefetcher_.advance();
      for (; first < count_; first += kStride) body(first);
    } else {
      prefetcher_.advance();
#pragma GCC unroll 4
      for (int64_t i = 0; i < count_; i += kStride) body(i);
    }
  }

 private:
  static constexpr bool kPrefetchesWithin = kVectors < kPrefillPanels;
  static constexpr int kBlock = 8;

  Prefetcher prefetcher_;
  int64_t count_;
};

}  // namespace
}  // namespace splitcore
