#pragma once

#include "kernels/kernel_table.h"
#include "kernels/simd/simd.h"

namespace splitcore {
namespace {

// Spreads a lookahead's rows evenly over the steps of a loop. In one burst they would fill the
// miss buffers, and the arithmetic would wait for memory.
class Prefetcher {
 public:
  Prefetcher(Lookahead ahead, int steps) : ahead_(ahead), steps_(steps) {}

  SPLITCORE_INLINE void step() {
    for (credit_ += ahead_.count; credit_ >= steps_; credit_ -= steps_) {
      const std::byte* const row = *ahead_.starts++;
      for (int offset = 0; offset < ahead_.row_bytes; offset += 64) {
        __builtin_prefetch(row + offset, /*rw=*/0, /*locality: to L2*/ 2);
      }
    }
  }

 private:
  Lookahead ahead_;
  int steps_;
  int credit_ = 0;
};

}  // namespace
}  // namespace splitcore
