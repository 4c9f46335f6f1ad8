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
      : next_(ahead.next), after_(ahead.after), turns_(ahead.turns), steps_(steps) {}

  SPLITCORE_INLINE void step() {
    for (credit_ += turns_; credit_ >= steps_; credit_ -= steps_) {
      SPLITCORE_UNROLL
      for (int offset = 0; offset < kPrefetchChunkBytes; offset += 64) {
        __builtin_prefetch(*next_ + offset, /*rw=*/0, /*locality: to L2*/ 2);
      }
      const auto* const rest = next_ + 1;
      next_ = after_;
      after_ = rest;
    }
  }

 private:
  const std::byte* const* next_;
  const std::byte* const* after_;
  int turns_;
  int steps_;
  int credit_ = 0;
};

}  // namespace
}  // namespace splitcore
