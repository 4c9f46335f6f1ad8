#include "attention/geometry/kept_keys.h"

#include <bit>

namespace splitcore {

// Counts whole blocks by their bits, and then subtracts what the first and the last block have
// outside `places`.
int64_t KeptKeys::count_places(Range places) const {
  const int64_t size = columns_.block_keys;
  const int64_t first = places.begin / size;
  const int64_t last = (places.end - 1) / size;
  int64_t kept = 0;
  for (int64_t index = first / kWordBits; index <= last / kWordBits; ++index) {
    uint64_t bits = word<Wanted::kKept>(index);
    if (index == first / kWordBits) {
      bits &= ~uint64_t{0} << first % kWordBits;
      if ((bits >> first % kWordBits & 1) != 0) kept -= places.begin - first * size;
    }
    if (index == last / kWordBits) {
      bits &= ~uint64_t{0} >> (kWordBits - 1 - last % kWordBits);
      if ((bits >> last % kWordBits & 1) != 0) kept -= (last + 1) * size - places.end;
    }
    kept += std::popcount(bits) * size;
  }
  return kept;
}

int64_t KeptKeys::count(const KeySet& set) const {
  if (words_ == nullptr) return set.size();
  int64_t kept = 0;
  for (Range keys : {set.prefix, set.window}) {
    for (; !keys.empty(); keys.begin = first_side(keys).end) {
      kept += count_places(places_of(first_side(keys)));
    }
  }
  return kept;
}

}  // namespace splitcore
