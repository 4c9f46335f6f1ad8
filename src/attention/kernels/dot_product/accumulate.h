// Computes weights . values with dot-product instructions, and packs both operands. The
// sums run over keys, so each word holds neighbouring keys. With an integer format, each row of
// weights and each column of V has its own unit within a strip.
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

  // The words from one column of packed V to the next: its keys, padded to whole vectors of words.
  SPLITCORE_INLINE static int pitch_of(const PackedStrip& values) {
    return rounded_up(values.keys, kWordKeys * kLanes) / kWordKeys;
  }

  // Packs the first kLanes columns of `from`, float32 [keys][pitch], into `to`, words
  // [depth][to_pitch]. Keys past the last count as zero. Returns each column's unit.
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

  // Packs and transposes `staged`, float32 [keys][pitch], into words [column][pitch_of(packed)],
  // and sets each column's unit. The staged rows must be padded to a whole vector.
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

  // Computes accumulator = accumulator * state.rescale + weights . values, over the keys
  // [first, first + count) of the strip. `first` must be a multiple of kKeyMultiple. `weights` is
  // float32 [count][kRows], and is packed here. The accumulator has PrefillPanel's layout.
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
          float* const at = accumulator + column * kRows + v * kLanes;
          if constexpr (ValueFormat::kHasUnit) sums = sums * row_units[v] * column_units[column];
          store(at, multiply_add(load(at), load(state.rescale + v * kLanes), sums));
        });
  }
};

}  // namespace
}  // namespace splitcore
