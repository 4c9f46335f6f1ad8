// Computes queries . keys with dot-product instructions, and packs both operands. With an
// integer format, each query and each key has its own unit: the value that a code of 1 stands for.
//
// In some columns all keys have a large common offset, which would use up their 8 bits. So with an
// integer format, the strip's mean key is subtracted from its keys before they are rounded, and
// query . mean is added to the scores in float32.
#pragma once

#include "attention/kernels/dot_product/product.h"
#include "attention/kernels/score_layout.h"
#include "attention/kernels/split_scale.h"
#include "core/stated_limits.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

template <class Product>
struct DotScores {
  using KeyFormat = typename Product::RowFormat;
  using QueryFormat = typename Product::PanelFormat;

  // The words in one packed query or key, with its padding.
  SPLITCORE_INLINE static int depth_for(int width) {
    return rounded_up(rounded_up(width, kLanes) / kPerWord<KeyFormat>, Product::kDepthMultiple);
  }

  // Sets `mean` to the mean of the keys. A column whose mean is not finite gets 0, so that one
  // key's NaN or infinity does not spread to the other keys.
  template <class Elements>
  SPLITCORE_INLINE static void find_mean(const RowList& keys, float* mean) {
    for (int column = 0; column < keys.width; column += kLanes) {
      const auto vector_of = [&](int key) {
        return Elements::read(keys.row(key) + bytes_before<Elements>(column));
      };
      Vec sums[2] = {};
      for (int key = 0; key + 1 < keys.count; key += 2) {
        sums[0] += vector_of(key);
        sums[1] += vector_of(key + 1);
      }
      if (keys.count % 2 != 0) sums[0] += vector_of(keys.count - 1);
      const Vec means = (sums[0] + sums[1]) / static_cast<float>(keys.count);
      store(mean + column, magnitude(means) < kInfinity ? means : Vec{});
    }
  }

  // Packs K into words [keys][depth], and sets each key's unit. It reads whole vectors of each row.
  template <class Elements>
  static void pack_keys(const RowList& list, const PackedStrip& strip) noexcept {
    const RowList keys = list;  // Local copies, which no store of bytes can alias.
    const PackedStrip packed = strip;
    if constexpr (KeyFormat::kHasUnit) find_mean<Elements>(keys, packed.mean);
    const int depth = depth_for(keys.width);
    for (int key = 0; key < keys.count; ++key) {
      const auto vector_at = [&, row = keys.row(key)](int column) {
        const Vec values = Elements::read(row + bytes_before<Elements>(column));
        return KeyFormat::kHasUnit ? values - load(packed.mean + column) : values;
      };
      packed.units[key] =
          pack_along<KeyFormat>(keys.width, vector_at, packed.words + key * depth, depth);
    }
  }

  // Packs bfloat16 K, whose neighbouring columns are words already. Its rows must be at least two
  // vectors wide.
  static void copy_keys(const RowList& list, const PackedStrip& packed) noexcept {
    const RowList keys = list;  // A local copy, which no store can alias.
    const int64_t pitch_bytes = depth_for(keys.width) * int64_t{sizeof(uint32_t)};
    const int64_t last = keys.width * int64_t{sizeof(uint16_t)} - int64_t{sizeof(Vec)};
    auto* to = reinterpret_cast<std::byte*>(packed.words);
    for (int key = 0; key < keys.count; ++key, to += pitch_bytes) {
      const std::byte* const from = keys.row(key);
      // The last load is moved back to end with the row, and overwrites all but the padding.
      store_as(to + pitch_bytes - sizeof(Vec), Vec{});
      for (int64_t at = 0; at < last; at += sizeof(Vec)) store_as(to + at, load_as<Vec>(from + at));
      store_as(to + last, load_as<Vec>(from + last));
    }
  }

  // Packs `staged`, float32 [kRows][pitch], padded with zeros to a whole vector. `packed` gets
  // kRows floats, each the factor for a row's scores, and then words [depth][kRows].
  template <int kRows>
  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    const SplitScale factors(scale);
    const int depth = depth_for(width);
    for (int first = 0; first < kRows; first += kLanes) {
      alignas(64) uint32_t words[kLanes][kMaxWidth / 2 + kMaxLanes];
      for (int row = 0; row < kLanes; ++row, staged += pitch) {
        const auto vector_at = [&](int column) {
          return load(staged + column) * factors.of_queries;
        };
        packed[first + row] =
            pack_along<QueryFormat>(width, vector_at, words[row], rounded_up(depth, kLanes)) *
            factors.of_scores;
      }
      for (int word = 0; word < depth; word += kLanes) {
        Vec square[kLanes];
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = load_as<Vec>(words[i] + word);
        transpose(square);
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) store(packed + (1 + word + i) * kRows + first, square[i]);
      }
    }
  }

  // Sets `products` to the queries' dot products with the strip's mean key.
  template <int kVectors>
  SPLITCORE_INLINE static void multiply_by_mean(const float* exact, const PackedStrip& keys,
                                                Vec (&products)[kVectors]) {
    constexpr int kChains = 4;  // Independent sums, which hide the latency of a multiply-add.
    Vec sums[kChains][kVectors] = {};
    for (int64_t column = 0; column < keys.width; column += kChains) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kChains; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          add_product(sums[i][v], splat(keys.mean[column + i]),
                      load(exact + ((column + i) * kVectors + v) * kLanes));
        }
      }
    }
    SPLITCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      products[v] = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
    }
  }

  // The strip's keys as rows of words.
  SPLITCORE_INLINE static RowList rows_of(const PackedStrip& keys) {
    if (keys.stored.base != nullptr) {
      RowList rows = keys.stored;
      rows.width /= kPerWord<KeyFormat>;
      return rows;
    }
    const int depth = depth_for(keys.width);
    return {reinterpret_cast<const std::byte*>(keys.words), keys.keys, depth,
            depth * int64_t{sizeof(uint32_t)}};
  }

  // Sets `scores`, [count][kRows], to queries . keys for the keys [first, first + count) of the
  // strip. `exact` is the same queries in PrefillPanel's packing, for the product with the mean. It
  // may write scores up to the next multiple of kLanes keys.
  template <int kVectors>
  static void score(const float* packed, const float* exact, const PackedStrip& keys, int first,
                    int count, const Lookahead& ahead, float* scores, float* maxima) noexcept {
    constexpr int kRows = kVectors * kLanes;
    Vec of_mean[kVectors] = {};
    if constexpr (KeyFormat::kHasUnit) multiply_by_mean(exact, keys, of_mean);
    const float* const key_units = keys.units + first;
    RowMaxima<kVectors> greatest;
    Product::template multiply<kVectors>(
        WordRows{rows_of(keys).slice(first, count)},
        reinterpret_cast<const uint32_t*>(packed + kRows),
        ahead, [&](int64_t key, int v, Vec sums) __attribute__((always_inline)) {
          const Vec scaled = sums * load(packed + v * kLanes);
          const Vec score = KeyFormat::kHasUnit
                                ? multiply_add(scaled, splat(key_units[key]), of_mean[v])
                                : scaled;
          store(scores + key * kRows + v * kLanes, score);
          greatest.note(v, score);
        });
    greatest.store_unless_null(maxima);
  }
};

}  // namespace
}  // namespace splitcore
