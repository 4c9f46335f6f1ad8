// Loops that run at the machine's limits, for the benchmarks to compare with.
#pragma once

#include "inspect/probe_table.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// Stops the compiler from dropping the work that made `value`.
inline void keep(Vec value) { [[maybe_unused]] const volatile Vec sink = value; }

inline double multiply_adds(int64_t rounds) noexcept {
  constexpr int kChains = kRegisters * 3 / 4;
  Vec chains[kChains];
  SPLITCORE_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = splat(static_cast<float>(rounds + i));
  for (int64_t round = 0; round < rounds; ++round) {
    // The chain is the addend, which Arm's instruction overwrites.
    SPLITCORE_UNROLL
    for (Vec& chain : chains) chain = multiply_add(chain, splat(0x1p-30F), chain);
  }
  SPLITCORE_UNROLL
  for (const Vec chain : chains) keep(chain);
  return 2.0 * kChains * kLanes * static_cast<double>(rounds);
}

// One core draws more from memory with several streams than with one.
inline void read_streams(const std::byte* memory, size_t bytes) noexcept {
  constexpr size_t kStreams = 4;
  const size_t stream_bytes = bytes / kStreams;
  BitsVec seen{};
  for (size_t offset = 0; offset + 64 <= stream_bytes; offset += 64) {
    SPLITCORE_UNROLL
    for (size_t stream = 0; stream < kStreams; ++stream) {
      seen |= load_as<BitsVec>(memory + stream * stream_bytes + offset);
    }
  }
  keep(from_bits(seen));
}

}  // namespace
}  // namespace splitcore
