#pragma once

#include <bit>
#include <cstdint>
#include <span>

#include "core/host_device.h"

namespace splitcore {

inline constexpr int64_t kCacheLineBytes = 64;

// std::min and std::max, which a GPU cannot call.
template <class Number>
SPLITCORE_HOST_DEVICE constexpr Number smaller(Number a, Number b) {
  return b < a ? b : a;
}

template <class Number>
SPLITCORE_HOST_DEVICE constexpr Number larger(Number a, Number b) {
  return a < b ? b : a;
}

template <class Integer>
SPLITCORE_HOST_DEVICE constexpr Integer ceil_div(Integer value, int64_t divisor) {
  return static_cast<Integer>((value + divisor - 1) / divisor);
}

template <class Integer>
SPLITCORE_HOST_DEVICE constexpr Integer round_up(Integer value, int64_t multiple) {
  return static_cast<Integer>(ceil_div(value, multiple) * multiple);
}

// The index of the lowest bit that is set. `bits` must not be 0.
SPLITCORE_HOST_DEVICE inline int lowest_set_bit(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(static_cast<long long>(bits)) - 1;
#else
  return std::countr_zero(bits);
#endif
}

constexpr int64_t product(std::span<const int64_t> values) {
  int64_t result = 1;
  for (const int64_t value : values) result *= value;
  return result;
}

// The integers in [begin, end). An empty range may have end < begin.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  SPLITCORE_HOST_DEVICE constexpr bool empty() const { return end <= begin; }
  SPLITCORE_HOST_DEVICE constexpr int64_t size() const { return empty() ? 0 : end - begin; }
  SPLITCORE_HOST_DEVICE constexpr bool contains(Range other) const {
    return begin <= other.begin && other.end <= end;
  }
  constexpr bool operator==(const Range&) const = default;
};

SPLITCORE_HOST_DEVICE constexpr Range intersect(Range a, Range b) {
  return {larger(a.begin, b.begin), smaller(a.end, b.end)};
}

// The smallest range that holds both.
SPLITCORE_HOST_DEVICE constexpr Range hull(Range a, Range b) {
  if (a.empty()) return b;
  if (b.empty()) return a;
  return {smaller(a.begin, b.begin), larger(a.end, b.end)};
}

// Cuts [0, total) into `pieces` ranges whose sizes differ by at most one, and returns range
// `index`.
SPLITCORE_HOST_DEVICE constexpr Range even_piece(int64_t total, int64_t pieces, int64_t index) {
  const int64_t size = total / pieces;
  const int64_t longer = total % pieces;
  const int64_t begin = index * size + smaller(index, longer);
  return {begin, begin + size + (index < longer ? 1 : 0)};
}

// Binary search for the first of `values` for which `holds` is false. Returns the range's end if
// there is none. Once `holds` is false, it must be false for all later values.
template <class Predicate>
SPLITCORE_HOST_DEVICE constexpr int64_t partition_point(Range values, const Predicate& holds) {
  while (!values.empty()) {
    const int64_t middle = values.begin + values.size() / 2;
    values = holds(middle) ? Range{middle + 1, values.end} : Range{values.begin, middle};
  }
  return values.begin;
}

}  // namespace splitcore
