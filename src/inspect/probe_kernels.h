// The loops of ProbeKernels and DotProbe. Each file in sets/ compiles them for one instruction set.
#pragma once

#include "inspect/probe_table.h"
#include "simd/simd.h"

namespace splitcore {
namespace {

// Stops the compiler from dropping the work that made `value`.
inline void keep(Vec value) { [[maybe_unused]] const volatile Vec sink = value; }

// Runs many independent chains of multiply-adds, so that their latency does not limit the rate.
inline double multiply_adds(int64_t rounds) noexcept {
  constexpr int kChains = kRegisters * 3 / 4;
  Vec chains[kChains];
  SPLITCORE_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = splat(static_cast<float>(rounds + i));
  for (int64_t round = 0; round < rounds; ++round) {
    // Arm's multiply-add overwrites its addend, so the chain is the addend to avoid a copy.
    SPLITCORE_UNROLL
    for (Vec& chain : chains) chain = multiply_add(chain, splat(0x1p-30F), chain);
  }
  SPLITCORE_UNROLL
  for (const Vec chain : chains) keep(chain);
  return 2.0 * kChains * kLanes * static_cast<double>(rounds);
}

// The same with a dot product that adds two products of bfloat16 numbers to each lane.
template <auto kAddDots>
double bfloat16_dots(int64_t rounds) noexcept {
  constexpr int kChains = kRegisters * 3 / 4;
  const BitsVec pairs = BitsVec{} + 0x3C013C01;  // Both numbers are about 2^-7.
  Vec chains[kChains];
  SPLITCORE_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = splat(static_cast<float>(rounds + i));
  for (int64_t round = 0; round < rounds; ++round) {
    SPLITCORE_UNROLL
    for (Vec& chain : chains) kAddDots(chain, pairs, pairs);
  }
  SPLITCORE_UNROLL
  for (const Vec chain : chains) keep(chain);
  return 4.0 * kChains * kLanes * static_cast<double>(rounds);
}

// Loads one vector from every 64 bytes. It reads several streams at once, because one core gets
// more bandwidth from several than from one.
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
