// q.k on packed words. Integer codes have a unit for each query and each key.
//
// Keys share a large offset in some columns, which would use up their 8 bits. So each step's mean
// is taken from its keys, and q.mean is added to the scores in float32.
#pragma once

#include "attention/kernels/dot_product/product.h"
#include "core/stated_limits.h"

namespace splitcore {
namespace {

template <class Product>
struct DotScores {
  using KeyFormat = typename Product::RowFormat;
  using QueryFormat = typename Product::PanelFormat;

  SPLITCORE_INLINE static int depth_for(int width) {
    return rounded_up(rounded_up(width, kLanes) / kPerWord<KeyFormat>, Product::kDepthMultiple);
  }

  // A column that is not finite keeps its offset, so that only the key at fault is lost.
  SPLITCORE_INLINE static void find_mean(const float* staged, int pitch,
                                         const PackedStrip& packed) {
    const int keys = packed.keys;
    for (int column = 0; column < packed.width; column += kLanes) {
      Vec sums[2] = {};
      for (int key = 0; key + 1 < keys; key += 2) {
        sums[0] += load(staged + key * pitch + column);
        sums[1] += load(staged + (key + 1) * pitch + column);
      }
      if (keys % 2 != 0) sums[0] += load(staged + (keys - 1) * pitch + column);
      const Vec mean = (sums[0] + sums[1]) / static_cast<float>(keys);
      store(packed.mean + column, magnitude(mean) < kInfinity ? mean : Vec{});
    }
  }

  static void pack_keys(const float* staged, int pitch, const PackedStrip& step) noexcept {
    const PackedStrip packed = step;  // A store of bytes could alias the original.
    if constexpr (KeyFormat::kHasUnit) find_mean(staged, pitch, packed);
    const int depth = depth_for(packed.width);
    for (int key = 0; key < packed.keys; ++key, staged += pitch) {
      const auto part = [&](int column) {
        const Vec values = load(staged + column);
        return KeyFormat::kHasUnit ? values - load(packed.mean + column) : values;
      };
      packed.units[key] =
          pack_along<KeyFormat>(packed.width, part, packed.words + key * depth, depth);
    }
  }

  // Packed queries are each row's unit times the scale, and then words [depth][kRows].
  template <int kRows>
  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    const int depth = depth_for(width);
    uint32_t words[kMaxWidth / 2];
    for (int row = 0; row < kRows; ++row, staged += pitch) {
      const auto part = [&](int column) { return load(staged + column); };
      packed[row] = pack_along<QueryFormat>(width, part, words, depth) * scale;
      for (int word = 0; word < depth; ++word) {
        store_as(packed + (1 + word) * kRows + row, words[word]);
      }
    }
  }

  template <int kVectors>
  static void score(const float* packed, const float* exact, const PackedStrip& keys, int first,
                    int count, const Lookahead& ahead, float* scores) noexcept {
    constexpr int kRows = kVectors * kLanes;
    Vec of_mean[kVectors] = {};
    if constexpr (KeyFormat::kHasUnit) {
      for (int column = 0; column < keys.width; ++column) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          add_product(of_mean[v], splat(keys.mean[column]),
                      load(exact + column * kRows + v * kLanes));
        }
      }
    }
    const int depth = depth_for(keys.width);
    const float* const key_units = keys.units + first;
    Product::template multiply<kVectors>(
        {keys.words + first * depth, depth, count, depth},
        reinterpret_cast<const uint32_t*>(packed + kRows),
        ahead, [&](int64_t key, int v, Vec sums) __attribute__((always_inline)) {
          const Vec scaled = sums * load(packed + v * kLanes);
          store(scores + key * kRows + v * kLanes,
                KeyFormat::kHasUnit ? multiply_add(scaled, splat(key_units[key]), of_mean[v])
                                    : scaled);
        });
  }
};

}  // namespace
}  // namespace splitcore
