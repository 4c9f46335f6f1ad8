#include "split/sort_ranges.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace splitcore {

// A radix sort from the lowest digit up, which skips the bits that are the same in every range.
void sort_ranges(std::vector<Range>& ranges) {
  constexpr size_t kFewRanges = 256;
  constexpr uint64_t kDigits = 1024;
  const auto key = [](Range range) { return static_cast<uint64_t>(range.begin); };
  if (ranges.size() < kFewRanges) {
    std::ranges::sort(ranges, {}, key);
    return;
  }
  uint64_t unsorted_bits = 0;
  for (const Range range : ranges) unsorted_bits |= key(range) ^ key(ranges.front());
  std::vector<Range> sorted(ranges.size());
  while (unsorted_bits != 0) {
    const int shift = std::countr_zero(unsorted_bits);
    unsorted_bits &= ~((kDigits - 1) << shift);
    const auto digit = [&](Range range) { return (key(range) >> shift) % kDigits; };
    std::array<size_t, kDigits> places{};
    for (const Range range : ranges) ++places[digit(range)];
    std::exclusive_scan(places.begin(), places.end(), places.begin(), size_t{0});
    for (const Range range : ranges) sorted[places[digit(range)]++] = range;
    ranges.swap(sorted);
  }
}

}  // namespace splitcore
