// Copies of short runs of bytes, for which a call to memcpy would cost more than the copy. The
// source and the destination must not overlap. In the split kernels, a line is a cache line.
#pragma once

#include "simd/simd.h"
#include "split/kernels/kernel_table.h"

namespace splitcore {
namespace {

constexpr int64_t kLineBytes = 64;
constexpr int64_t kVectorBytes = sizeof(BitsVec);

// The bytes from `address` to the next line boundary, or 0 if it lies on one.
SPLITCORE_INLINE int64_t bytes_to_line(const std::byte* address) {
  return static_cast<int64_t>(-reinterpret_cast<uintptr_t>(address) % kLineBytes);
}

// Prefetches base + offset into L2. The sum is formed as an integer because it may lie past the
// array, where pointer arithmetic is undefined.
SPLITCORE_INLINE void prefetch_line(const std::byte* base, int64_t offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(base) + offset), 0, 2);
}

template <int64_t kBytes>
SPLITCORE_INLINE void move_bytes(const std::byte* from, std::byte* to) {
  if constexpr (kBytes < kVectorBytes) {
    __builtin_memcpy(to, from, kBytes);
  } else {
    SPLITCORE_UNROLL
    for (int64_t at = 0; at < kBytes; at += kVectorBytes) {
      store_as(to + at, load_as<BitsVec>(from + at));
    }
  }
}

// Copies `bytes` bytes as two moves that may overlap. It needs kBytes / 2 < bytes <= kBytes.
template <int64_t kBytes>
SPLITCORE_INLINE void move_both_ends(const std::byte* from, std::byte* to, int64_t bytes) {
  constexpr int64_t kHalf = (kBytes + 1) / 2;
  move_bytes<kHalf>(from, to);
  move_bytes<kHalf>(from + bytes - kHalf, to + bytes - kHalf);
}

// Copies `bytes` bytes, at least kLineBytes. All moves but the first and last store aligned lines.
SPLITCORE_INLINE void move_lines(const std::byte* from, std::byte* to, int64_t bytes) {
  move_bytes<kLineBytes>(from, to);
  const int64_t last = bytes - kLineBytes;
  for (int64_t at = 1 + bytes_to_line(to + 1); at < last; at += kLineBytes) {
    move_bytes<kLineBytes>(from + at, to + at);
  }
  move_bytes<kLineBytes>(from + last, to + last);
}

// Calls visit.operator()<N>() with the least power of two N >= bytes, for 1 to 64 bytes.
template <int64_t kBytes = 1, class Visit>
SPLITCORE_INLINE void with_size_class(int64_t bytes, const Visit& visit) {
  if constexpr (kBytes < kLineBytes) {
    if (bytes > kBytes) {
      with_size_class<2 * kBytes>(bytes, visit);
      return;
    }
  }
  visit.template operator()<kBytes>();
}

// Copies any number of bytes, and touches nothing outside them.
SPLITCORE_INLINE void copy_run(const std::byte* from, std::byte* to, int64_t bytes) {
  // memcpy is used for at least this many bytes, because glibc can then bypass the cache. It is not
  // used for fewer: on rows of 2 to 8 KiB, memcpy was at times many times slower than a plain loop
  // (Zen 3).
  constexpr int64_t kLibraryBytes = 8 << 20;
  if (bytes >= kLibraryBytes) {
    __builtin_memcpy(to, from, bytes);
  } else if (bytes >= kLineBytes) {
    move_lines(from, to, bytes);
  } else if (bytes > 0) {
    with_size_class(bytes, [&]<int64_t kBytes> { move_both_ends<kBytes>(from, to, bytes); });
  }
}

// Calls move(source, target) at each point of the grid. If the source is denser along the outer
// axis, the copy is a transpose. The inner axis is then taken a few runs at a time, so that each
// line of the source is used up before it leaves the cache.
template <class Move>
SPLITCORE_INLINE void walk_grid(const std::byte* from, std::byte* to, CopyAxis outer,
                                CopyAxis inner, const Move& move) {
  constexpr int64_t kInnerRuns = 8;  // The associativity of L1 on Zen 3.
  const auto distance = [](int64_t stride) { return stride < 0 ? -stride : stride; };
  const bool transposed = distance(outer.from_stride_bytes) < distance(inner.from_stride_bytes);
  const int64_t inner_runs = transposed ? kInnerRuns : inner.count;
  for (int64_t first = 0; first < inner.count; first += inner_runs) {
    const int64_t end = first + inner_runs < inner.count ? first + inner_runs : inner.count;
    for (int64_t row = 0; row < outer.count; ++row) {
      const std::byte* const source = from + row * outer.from_stride_bytes;
      std::byte* const target = to + row * outer.to_stride_bytes;
#pragma GCC unroll 4
      for (int64_t index = first; index < end; ++index) {
        move(source + index * inner.from_stride_bytes, target + index * inner.to_stride_bytes);
      }
    }
  }
}

// Copies outer.count * inner.count runs of `run_bytes` bytes. It picks the kind of move once, from
// the size of a run.
inline void copy_grid(const std::byte* from, std::byte* to, CopyAxis outer, CopyAxis inner,
                      int64_t run_bytes) noexcept {
  const auto walk = [&](const auto& move) { walk_grid(from, to, outer, inner, move); };
  if (run_bytes > kLineBytes) {
    walk(
        [=](const std::byte* source, std::byte* target) { move_lines(source, target, run_bytes); });
    return;
  }
  with_size_class(run_bytes, [&]<int64_t kBytes> {
    if (run_bytes == kBytes) {
      walk([](const std::byte* source, std::byte* target) { move_bytes<kBytes>(source, target); });
    } else if constexpr (kBytes > 2) {
      walk([=](const std::byte* source, std::byte* target) {
        move_both_ends<kBytes>(source, target, run_bytes);
      });
    }
  });
}

}  // namespace
}  // namespace splitcore
