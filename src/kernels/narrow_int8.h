// Decode over int8 keys and values as 16-bit integer dot products, which take half the multiplies.
// For instruction sets that have `multiply_add_pairs`.
#pragma once

#include "kernels/kernel_table.h"
#include "kernels/prefetch.h"
#include "kernels/score_layout.h"

namespace splitcore {
namespace {

struct Int16Unit {
  Vec unit;         // The largest magnitude is 32767 of these.
  Vec nan_or_zero;  // NaN if any value is not finite.
};

// For each row of values laid out as scores are. `count` is rounded up to the lanes.
template <int kRows>
SPLITCORE_INLINE Int16Unit int16_unit(const float* values, int count) {
  Vec top{};
  Vec nan_or_zero{};
  for (int i = 0; i < count; i += kLanes) {
    top = maximum(magnitude(load(values + i)), top);
    nan_or_zero = multiply_add(load(values + i), Vec{}, nan_or_zero);
  }
  top = ScoreLayout<kRows>::across_keys(top, [](Vec a, Vec b) { return maximum(a, b); });
  return {maximum(top * (1.0F / 32767), splat(__FLT_MIN__)),
          ScoreLayout<kRows>::across_keys(nan_or_zero, [](Vec a, Vec b) { return a + b; })};
}

// Packed queries are one vector of the rows' scales, then int16 [chunk][kRows][kChunk]. As in
// NarrowPanel, the last chunk steps back to end with the row.
template <int kRows>
struct Int8Panel {
  static constexpr int kStep = 8 / kRows;
  static constexpr int kChunk = 2 * kLanes;
  static constexpr int kRunColumns = 8 * kChunk;  // Between prefetches.

  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int row = 0; row < kRows; ++row, staged += pitch) {
      const auto [unit, nan_or_zero] = int16_unit<1>(staged, width);
      for (int lane = row; lane < kLanes; lane += kRows)
        packed[lane] = unit[0] * scale + nan_or_zero[0];

      for (int column = 0; column < width; column += kChunk) {
        const int first = smaller(column, width - kChunk);
        const auto half = [&](int at) {
          return lane_indices() + at >= column ? load(staged + at) / unit : Vec{};
        };
        store_as(packed + kLanes + (column / kChunk * kRows + row) * kLanes,
                 round_to_int16(half(first), half(first + kLanes)));
      }
    }
  }

  SPLITCORE_INLINE static void score_chunk(IntVec (&sums)[kStep * kRows], const float* queries,
                                           const std::byte* const (&key)[kStep], int64_t column) {
    TwoBits16Vec keys[kStep];
    SPLITCORE_UNROLL
    for (int i = 0; i < kStep; ++i) keys[i] = load_two_int8_as_16(key[i] + column);
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto query =
          __builtin_bit_cast(TwoBits16Vec, in_register(load(queries + row * kLanes)));
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep; ++i) {
        sums[i * kRows + row] = multiply_add_pairs(query, keys[i], sums[i * kRows + row]);
      }
    }
  }

  // A lane sums at most 1024 / kLanes products below 2^22, so it cannot overflow.
  static void score(const float* packed, const RowList& keys, const Lookahead& ahead, bool /*add*/,
                    float* scores) noexcept {
    const Vec row_scales = load(packed);
    const float* const queries = packed + kLanes;
    const int64_t width = keys.width;
    Prefetcher prefetcher(ahead, (keys.count + kStep - 1) / kStep);
    for (int first = 0; first < keys.count; first += kStep, scores += kStep * kRows) {
      prefetcher.step();
      const std::byte* key[kStep];
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep; ++i) key[i] = keys.starts[first + i] + keys.offset_bytes;
      IntVec sums[kStep * kRows] = {};
      int64_t column = 0;
      for (; column + kRunColumns <= width; column += kRunColumns) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kRunColumns; i += kChunk) {
          score_chunk(sums, queries + (column + i) * kRows / 2, key, column + i);
        }
      }
      for (; column < width; column += kChunk) {
        score_chunk(sums, queries + column * kRows / 2, key,
                    column + kChunk <= width ? column : width - kChunk);
      }
      Vec products[kStep * kRows];
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep * kRows; ++i) products[i] = __builtin_convertvector(sums[i], Vec);
      store(scores, sum_each(products) * row_scales);
    }
  }

  // One pass over the keys, for the kVectors (an even number) of columns that start at `column`.
  // Only the last kKept of those go into the totals.
  template <int kVectors, int kKept = kVectors>
  SPLITCORE_INLINE static void accumulate_columns(const int32_t* pairs, const RowList& values,
                                                  int64_t column, Prefetcher& prefetcher,
                                                  Int16Unit weights, const PanelSoftmax& state,
                                                  float* totals) {
    const int64_t offset_bytes = values.offset_bytes + column;
    IntVec tile[kVectors][kRows] = {};
    for (int64_t first = 0; first < values.count; first += kRowListSlack) {
      prefetcher.step();
      SPLITCORE_UNROLL
      for (int64_t key = first; key < first + kRowListSlack; key += 2) {
        TwoBits16Vec chunks[kVectors];
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; i += 2) {
          interleave(load_two_int8_as_16(values.starts[key] + offset_bytes + i * kLanes),
                     load_two_int8_as_16(values.starts[key + 1] + offset_bytes + i * kLanes),
                     chunks + i);
        }
        SPLITCORE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const auto pair = __builtin_bit_cast(TwoBits16Vec, IntVec{} + pairs[key * kRows + row]);
          SPLITCORE_UNROLL
          for (int i = 0; i < kVectors; ++i) {
            tile[i][row] = multiply_add_pairs(pair, chunks[i], tile[i][row]);
          }
        }
      }
    }
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec unit = splat(weights.unit[row] + weights.nan_or_zero[row]);
      SPLITCORE_UNROLL
      for (int i = kVectors - kKept; i < kVectors; ++i) {
        const Vec sums = restore_order(__builtin_convertvector(tile[i & ~1][row], Vec),
                                       __builtin_convertvector(tile[i | 1][row], Vec), i % 2);
        float* const total = totals + ((i - (kVectors - kKept)) * kRows + row) * kLanes;
        store(total, multiply_add(sums, unit, load(total) * state.rescale[row]));
      }
    }
  }

  // Totals are laid out as in NarrowPanel. A sum of kMaxStepKeys products cannot overflow.
  static void accumulate(const float* weights, const RowList& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* totals) noexcept {
    // Entry [key][row] holds the weights of this key and the next; those of odd keys go unused.
    // Keys past the last have weight 0.
    int32_t pairs[(kMaxStepKeys + kRowListSlack) * kRows];
    const int count = values.count * kRows;
    const Int16Unit scaling = int16_unit<kRows>(weights, count);
    const Vec inverse = 1 / scaling.unit;
    const auto rounded = [&](int at) {
      return lane_indices() + at < count ? round_to_int32(load(weights + at) * inverse) : IntVec{};
    };
    const int batches = (values.count + kRowListSlack - 1) / kRowListSlack;
    for (int i = 0; i < batches * kRowListSlack * kRows; i += kLanes) {
      store_as(pairs + i, (rounded(i) & 0xFFFF) | rounded(i + kRows) << 16);
    }

    constexpr int kPassColumns = kStep * kLanes;
    const int width = values.width;
    Prefetcher prefetcher(ahead, (width / kPassColumns + width % kPassColumns / kChunk +
                                  vectors_for(width % kChunk)) *
                                     batches);
    int column = 0;
    for (; column + kPassColumns <= width; column += kPassColumns) {
      accumulate_columns<kStep>(pairs, values, column, prefetcher, scaling, state,
                                totals + column * kRows);
    }
    for (; column + kChunk <= width; column += kChunk) {
      accumulate_columns<2>(pairs, values, column, prefetcher, scaling, state,
                            totals + column * kRows);
    }
    for (; column < width; column += kLanes) {
      accumulate_columns<2, 1>(pairs, values, smaller(column + kLanes, width) - kChunk, prefetcher,
                               scaling, state, totals + column * kRows);
    }
  }
};

}  // namespace
}  // namespace splitcore
