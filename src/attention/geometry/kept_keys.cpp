#include "attention/geometry/kept_keys.h"

#include <bit>

namespace splitcore {

// Counts whole blocks by their bits, and then subtracts what the first and the last block have
// outside `places`.
void KeptKeys::add_places(Range places, Count& count) const {
  const int64_t size = columns_.block_keys;
  const int64_t first = places.begin / size;
  const int64_t last = (places.end - 1) / size;
  uint64_t previous_bit = 0;
  for (int64_t index = first / kWordBits; index <= last / kWordBits; ++index) {
    uint64_t bits = word<Wanted::kKept>(index);
    if (index == first / kWordBits) {
      bits &= ~uint64_t{0} << first % kWordBits;
      if ((bits >> first % kWordBits & 1) != 0) count.keys -= places.begin - first * size;
    }
    if (index == last / kWordBits) {
      bits &= ~uint64_t{0} >> (kWordBits - 1 - last % kWordBits);
      if ((bits >> last % kWordBits & 1) != 0) count.keys -= (last + 1) * size - places.end;
    }
    count.keys += std::popcount(bits) * size;
    // A run begins at each set bit that follows a clear one.
    count.runs += std::popcount(bits & ~(bits << 1 | previous_bit));
    previous_bit = bits >> (kWordBits - 1);
  }
}

KeptKeys::Count KeptKeys::count(const KeySet& set) const {
  if (words_ == nullptr)
    return {set.size(), (set.prefix.empty() ? 0 : 1) + (set.window.empty() ? 0 : 1)};
  Count kept;
  for (Range keys : {set.prefix, set.window}) {
    for (; !keys.empty(); keys.begin = first_side(keys).end) {
      add_places(places_of(first_side(keys)), kept);
    }
  }
  return kept;
}

}  // namespace splitcore
