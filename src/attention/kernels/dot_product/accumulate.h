// weights . V on packed words. Within a step, integer codes have a unit for each row of weights
// and each column of V.
#pragma once

#include "attention/kernels/dot_product/product.h"

namespace splitcore {
namespace {

template <class Product>
struct DotAccumulate {
  using ValueFormat = typename Product::RowFormat;
  using WeightFormat = typename Product::PanelFormat;
  static constexpr int kWordKeys = kPerWord<ValueFormat>;
  static constexpr int kKeyMultiple = kWordKeys * Product::kDepthMultiple;
  static constexpr int kMostDepth = kMaxStripKeys / kWordKeys;

  SPLITCORE_INLINE static int pitch_of(const PackedStrip& values) {
    return rounded_up(values.keys, kWordKeys * kLanes) / kWordKeys;
  }

  // Packs one vector from each of the rows of `from` into words [depth][to_pitch], with zeros past
  // the last key. Returns the lanes' units.
  template <class Format>
  SPLITCORE_INLINE static Vec pack_lanes(const float* from, int pitch, int keys, int depth,
                                         uint32_t* to, int to_pitch) {
    Vec unit = splat(1);
    if constexpr (Format::kHasUnit) {
      Peak peak;
#pragma GCC unroll 4
      for (int key = 0; key < keys; ++key) peak.add(magnitude(load(from + key * pitch)));
      unit = Format::unit_for(peak.in_each_lane());
    }
    const Vec inverse_unit = 1 / unit;
    int word = 0;
    for (; word < keys / kWordKeys; ++word, from += kWordKeys * pitch) {
      store_as(to + word * to_pitch,
               pack_across<Format>(inverse_unit, [&](int i) { return load(from + i * pitch); }));
    }
    for (int left = keys % kWordKeys; word < depth; ++word, left = 0) {
      store_as(to + word * to_pitch, pack_across<Format>(inverse_unit, [&](int i) {
                 return i < left ? load(from + i * pitch) : Vec{};
               }));
    }
    return unit;
  }

  static void pack_values(const float* staged, int pitch, const PackedStrip& packed) noexcept {
    const int depth = pitch_of(packed);
    for (int column = 0; column < packed.width; column += kLanes) {
      uint32_t words[kMostDepth][kLanes];
      store(packed.units + column,
            pack_lanes<ValueFormat>(staged + column, pitch, packed.keys, depth, words[0], kLanes));
      for (int word = 0; word < depth; word += kLanes) {
        Vec square[kLanes];
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load_as<Vec>(words[word + i]);
        transpose(square);
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          store_as(packed.words + (column + i) * depth + word, square[i]);
        }
      }
    }
  }

  template <int kVectors>
  static void accumulate(const float* weights, const PackedStrip& values, int first, int count,
                         const Lookahead& ahead, const PanelSoftmax& state,
                         float* accumulator) noexcept {
    constexpr int kRows = kVectors * kLanes;
    const int depth = rounded_up(count, kKeyMultiple) / kWordKeys;
    alignas(64) uint32_t words[kMostDepth * kRows];
    Vec row_units[kVectors];
    for (int v = 0; v < kVectors; ++v) {
      row_units[v] = pack_lanes<WeightFormat>(weights + v * kLanes, kRows, count, depth,
                                              words + v * kLanes, kRows);
    }
    const float* const column_units = values.units;
    Product::template multiply<kVectors>(
        {values.words + first / kWordKeys, pitch_of(values), values.width, depth}, words,
        ahead, [&](int64_t column, int v, Vec sums) __attribute__((always_inline)) {
          float* const total = accumulator + column * kRows + v * kLanes;
          if constexpr (ValueFormat::kHasUnit) sums = sums * row_units[v] * column_units[column];
          store(total, multiply_add(load(total), load(state.rescale + v * kLanes), sums));
        });
  }
};

}  // namespace
}  // namespace splitcore
