#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "core/integers.h"
#include "kernels/kernel_table.h"
#include "runtime/arena.h"

namespace splitcore {

// The memory of the next tile, dealt out among the kernel calls of the current one.
class PrefetchList {
 public:
  PrefetchList(Arena& arena, const RowKernels& kernels)
      : kernels_(kernels), chunks_(arena.take<const std::byte*>(kCapacity + kRowListSlack)) {}

  void clear() { count_ = 0; }

  // Adds `spans` stretches of memory, `stride` bytes apart. Past 1 MiB, prefetching would only
  // push the current tile out of the cache, so the rest is dropped.
  void add(const std::byte* first, int64_t bytes, int64_t spans = 1, int64_t stride = 0) {
    if (stride == bytes) bytes *= std::exchange(spans, 1);
    // A span that starts inside a cache line ends in one more; its last chunk steps back to it.
    const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) % kCacheLineBytes);
    const int64_t chunks = ceil_div(bytes + skew, kPrefetchChunkBytes);
    const int64_t last = std::max<int64_t>(bytes - 1 - kPrefetchChunkBytes + kCacheLineBytes, 0);
    if (count_ + spans * chunks > kCapacity) return;
    if (chunks == 1) {
      append(first, spans, stride);
      return;
    }
    for (int64_t span = 0; span < spans; ++span) {
      append(first + span * stride, chunks, kPrefetchChunkBytes);
      chunks_[count_ - 1] = first + span * stride + last;
    }
  }

  // Closes the list, to be taken in `calls` parts. Its two halves take turns.
  void deal(int64_t calls) {
    if (count_ % 2 != 0) append(chunks_[count_ - 1], 1, 0);
    turns_per_call_ = ceil_div(count_, calls);
    turn_ = 0;
  }

  Lookahead take() {
    const int64_t first = std::exchange(turn_, std::min(turn_ + turns_per_call_, count_));
    const auto at = [this](int64_t turn) { return chunks_ + turn % 2 * (count_ / 2) + turn / 2; };
    return {at(first), at(first + 1), static_cast<int>(turn_ - first)};
  }

 private:
  static constexpr int64_t kCapacity = (1 << 20) / kPrefetchChunkBytes;

  void append(const std::byte* first, int64_t count, int64_t stride) {
    kernels_.list_rows(chunks_ + count_, static_cast<int>(count), first, stride);
    count_ += count;
  }

  const RowKernels& kernels_;
  const std::byte** chunks_;
  int64_t count_ = 0;
  int64_t turn_ = 0;
  int64_t turns_per_call_ = 0;
};

}  // namespace splitcore
