// Dropout's random numbers come from a counter-based generator: each is a hash of the seed, the row
// and the key. So no mask is stored, and every pass, tile and thread sees the same numbers.
//
// This file hashes the seed and the row to 64 bits. kernels/dropout.h hashes those with each key.
#pragma once

#include <cstdint>
#include <optional>

#include "attention/geometry/sequence.h"
#include "splitcore/attention.h"

namespace splitcore {

struct CheckedDropout {
  uint64_t seed;
  uint32_t threshold;  // A weight drops if its random number is below this.
  float factor;        // Multiplies the weights that are kept.

  uint64_t hash_of(QueryRow row) const {
    const auto pair = [](uint64_t high, uint64_t low) { return high << 32 | low; };
    return mix(mix(mix(seed) + pair(row.sequence, row.head)) + row.query);
  }

 private:
  // One step of the SplitMix64 generator, with its published constants.
  static uint64_t mix(uint64_t bits) {
    bits += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }
};

// Returns nothing if the probability is 0.
std::optional<CheckedDropout> check_dropout(const Dropout& dropout, Device device);

}  // namespace splitcore
