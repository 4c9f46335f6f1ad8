#pragma once

#include "kernels/kernel_table.h"
#include "kernels/simd/simd.h"

namespace splitcore {
namespace {

// Spreads a lookahead's chunks evenly over the steps of a loop. In one burst they would fill the
// miss buffers, and the arithmetic would wait for memory.
class Prefetcher {
 public:
  Prefetcher(const Lookahead& ahead, int steps)
      : chunks_(ahead.chunks),
        stream_chunks_(ahead.stream_chunks),
        turn_(ahead.first_turn),
        turns_(ahead.turns),
        steps_(steps) {}

  SPLITCORE_INLINE void step() {
    for (credit_ += turns_; credit_ >= steps_; credit_ -= steps_, ++turn_) {
      const std::byte* const chunk =
          chunks_[turn_ % kPrefetchStreams * stream_chunks_ + turn_ / kPrefetchStreams];
      SPLITCORE_UNROLL
      for (int offset = 0; offset < kPrefetchChunkBytes; offset += 64) {
        __builtin_prefetch(chunk + offset, /*rw=*/0, /*locality: to L2*/ 2);
      }
    }
  }

 private:
  const std::byte* const* chunks_;
  unsigned stream_chunks_;
  unsigned turn_;
  int turns_;
  int steps_;
  int credit_ = 0;
};

}  // namespace
}  // namespace splitcore
