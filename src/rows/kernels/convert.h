// The kernels that convert whole rows to and from float32. Throughout, `stride` is the number of
// bytes from one element of a row to the next, or from one pair to the next for paired 4-bit codes.
#pragma once

#include "rows/kernel_table.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

// kDenseStride is the `stride` of a dense row. kElementsPerStride is 2 for paired codes, else 1.
template <class Elements>
constexpr int kDenseStride = larger(Elements::kBits / 8, 1);
template <class Elements>
constexpr int kElementsPerStride = larger(8 / Elements::kBits, 1);

// Reads `count` elements, at most kLanes, and nothing beyond them. The other lanes are zero.
template <class Elements>
[[gnu::noinline]] Vec gather(const std::byte* from, int64_t stride, int count) {
  constexpr int kBytes = kDenseStride<Elements>;
  if constexpr (kBytes <= 4) {
    // Dense elements that fill whole words are assembled in a register. Going through a buffer is
    // slower, because a vector load stalls until the smaller stores that feed it have finished.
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
  for (int index = 0; index * kElementsPerStride<Elements> < count; ++index) {
    __builtin_memcpy(dense + index * kBytes, from + index * stride, kBytes);
  }
  return lane_indices() < count ? Elements::read(dense) : Vec{};
}

// Writes the first `count` lanes as elements, and nothing beyond them.
template <class Elements>
inline void scatter(std::byte* to, int64_t stride, int count, Vec values) {
  std::byte dense[kLanes * kDenseStride<Elements>];
  Elements::write(dense, values);
  for (int lane = 0; lane < count; ++lane) {
    __builtin_memcpy(to + lane * stride, dense + lane * kDenseStride<Elements>,
                     kDenseStride<Elements>);
  }
}

// How many of a row's leading elements can be moved as whole vectors.
template <class Elements>
SPLITCORE_INLINE int dense_width(int width, int64_t stride) {
  return stride == kDenseStride<Elements> ? width / kLanes * kLanes : 0;
}

// Calls visit(column, values, count) for each vector of a row, and reads nothing past the row.
// `count` is the number of lanes in use, and the other lanes are zero.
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
    visit(column,
          gather<Elements>(row + column / kElementsPerStride<Elements> * stride, stride, count),
          count);
  }
}

// Converts rows to `staged`, float32 [rows][pitch], and pads each with zeros to a whole vector.
template <class Elements>
void widen_rows(const RowList& list, int64_t stride, float* staged, int pitch) noexcept {
  const RowList rows = list;  // A local copy, which no store can alias.
  const int width = rows.width;
  // A row's last, incomplete vector can be loaded whole if the load ends inside rows that directly
  // follow it in memory. First come rows narrower than a vector that lie end to end.
  const bool is_dense = Elements::kBits >= 8 && stride == kDenseStride<Elements>;
  int row = 0;
  if (is_dense && 0 < width && width < kLanes && rows.offsets_bytes == nullptr &&
      rows.stride_bytes == bytes_before<Elements>(width)) {
    const int end = rows.count - (kLanes - 1) / width;
    for (; row < end; ++row, staged += pitch) {
      store(staged,
            lane_indices() < width ? Elements::read(rows.base + row * rows.stride_bytes) : Vec{});
    }
  }
  // Any other row may run on into the next row, if that is wide enough.
  const bool may_run_on = is_dense && width % kLanes != 0 && 2 * width >= kLanes;
  for (; row < rows.count; ++row, staged += pitch) {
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

// Stores values * factor as one row of `width` elements, and writes nothing past the row. It reads
// `values` up to the next whole vector.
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

// True if no value is infinite or NaN. `count` is rounded up to a whole vector.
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
