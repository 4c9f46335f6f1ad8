// Kernels over whole rows: conversion at any stride, mask classes and merging.
#pragma once

#include "rows/kernel_table.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

// What a stride steps over: an element, or a byte of two.
template <class Elements>
constexpr int kUnitBytes = larger(Elements::kBits / 8, 1);
template <class Elements>
constexpr int kUnitElements = larger(8 / Elements::kBits, 1);

// Reads `count` elements and nothing beyond them; the other lanes are zero.
template <class Elements>
[[gnu::noinline]] Vec gather(const std::byte* from, int64_t stride, int count) {
  constexpr int kBytes = kUnitBytes<Elements>;
  if constexpr (kBytes <= 4) {
    // Whole words are joined in a register, since a wide load must wait for narrow stores.
    if (const int bits = count * Elements::kBits; stride == kBytes && bits % 32 == 0) {
      constexpr int kWords = kLanes * kBytes / 4;
      BitsVec words{};
      SPLITCORE_UNROLL
      for (int word = 0; word < kWords; ++word) {
        if (32 * word < bits) words[word] = load_as<uint32_t>(from + 4 * word);
      }
      const Vec values = Elements::read(reinterpret_cast<const std::byte*>(&words));
      return lane_indices() < count ? values : Vec{};
    }
  }
  std::byte dense[kLanes * kBytes] = {};
  for (int unit = 0; unit * kUnitElements<Elements> < count; ++unit) {
    __builtin_memcpy(dense + unit * kBytes, from + unit * stride, kBytes);
  }
  return lane_indices() < count ? Elements::read(dense) : Vec{};
}

template <class Elements>
inline void scatter(std::byte* to, int64_t stride, int count, Vec values) {
  std::byte dense[kLanes * kUnitBytes<Elements>];
  Elements::write(dense, values);
  for (int lane = 0; lane < count; ++lane) {
    __builtin_memcpy(to + lane * stride, dense + lane * kUnitBytes<Elements>, kUnitBytes<Elements>);
  }
}

// How many of a row's leading elements can be moved as whole vectors.
template <class Elements>
SPLITCORE_INLINE int dense_width(int width, int64_t stride) {
  return stride == kUnitBytes<Elements> ? width / kLanes * kLanes : 0;
}

// Calls visit(column, values, lanes in use) for each vector of a row.
template <class Elements, class Visit>
SPLITCORE_INLINE void for_each_vector(const std::byte* row, int64_t stride, int width,
                                      const Visit& visit) {
  const int64_t dense = dense_width<Elements>(width, stride);
  int64_t column = 0;
#pragma GCC unroll 4
  for (; column < dense; column += kLanes) {
    visit(column, Elements::read(row + bytes_before<Elements>(column)), kLanes);
  }
  for (; column < width; column += kLanes) {
    const int count = smaller(kLanes, static_cast<int>(width - column));
    visit(column, gather<Elements>(row + column / kUnitElements<Elements> * stride, stride, count),
          count);
  }
}

template <class Elements>
void widen_rows(const RowList& list, int64_t stride, float* staged, int pitch) noexcept {
  const RowList rows = list;  // A copy, which the compiler knows that no store can change.
  const int width = rows.width;
  // The last vector may run on into the next row, where that one follows at once and holds it.
  const bool may_run_on = width % kLanes != 0 && 2 * width >= kLanes && Elements::kBits >= 8 &&
                          stride == kUnitBytes<Elements>;
  for (int row = 0; row < rows.count; ++row, staged += pitch) {
    const std::byte* const from = rows.row(row);
    if (may_run_on && row + 1 < rows.count &&
        rows.row(row + 1) == from + bytes_before<Elements>(width)) {
      for (int column = 0; column < width; column += kLanes) {
        const Vec values = Elements::read(from + bytes_before<Elements>(column));
        store(staged + column, lane_indices() < width - column ? values : Vec{});
      }
    } else {
      for_each_vector<Elements>(
          from, stride, width,
          [staged](int64_t column, Vec values, int /*count*/) { store(staged + column, values); });
    }
  }
}

template <class Elements>
void store_row(const float* values, float factor, int width, std::byte* row,
               int64_t stride) noexcept {
  const int64_t dense = dense_width<Elements>(width, stride);
  int64_t column = 0;
  for (; column < dense; column += kLanes) {
    Elements::write(row + bytes_before<Elements>(column), load(values + column) * factor);
  }
  for (; column < width; column += kLanes) {
    const int count = smaller(kLanes, static_cast<int>(width - column));
    scatter<Elements>(row + column * stride, stride, count, load(values + column) * factor);
  }
}

inline bool all_finite(const float* values, int64_t count) noexcept {
  constexpr uint32_t kExponent = 0x7F800000;
  IntVec special{};
  for (int64_t i = 0; i < count; i += kLanes) {
    special |= (bits_of(load(values + i)) & kExponent) == kExponent;
  }
  return !any(special);
}

}  // namespace
}  // namespace splitcore
