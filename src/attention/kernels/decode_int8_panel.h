// Decode over int8 keys and values as 16-bit integer dot products, which take half the multiplies.
// For instruction sets that have `add_int16_dots`.
#pragma once

#include "attention/kernels/decode_panel.h"
#include "attention/kernels/prefetcher.h"
#include "attention/kernels/score_layout.h"
#include "rows/kernels/codes.h"

namespace splitcore {
namespace {

// Values as multiples of a unit, for each row.
struct FixedPoint {
  Vec unit;  // The largest magnitude is 32767 of these. NaN if any value is not finite.
  // Whether the values beside the largest are so small that bfloat16 would hold them better.
  IntVec is_peaked;
};

// Takes `count` values for each row, laid out as scores are and zero up to a whole vector.
template <int kRows>
SPLITCORE_INLINE FixedPoint fixed_point(const float* values, int count) {
  Vec top{};
  Vec sum{};
  for (int i = 0; i < count * kRows; i += kLanes) {
    top = maximum(magnitude(load(values + i)), top);
    sum += magnitude(load(values + i));
  }
  top = ScoreLayout<kRows>::across_keys(top, [](Vec a, Vec b) { return maximum(a, b); });
  sum = ScoreLayout<kRows>::across_keys(sum, [](Vec a, Vec b) { return a + b; });
  const Vec unit = maximum(top * (1.0F / 32767), splat(__FLT_MIN__));
  return {unit + sum * 0, sum - top < unit * (128.0F * static_cast<float>(count - 1))};
}

// Two vectors' worth of (a[i], b[i]) pairs. Each stays within its 16 bytes, which is the quick way
// on x86, and `restore_order` undoes that.
SPLITCORE_INLINE void interleave(TwoBits16Vec a, TwoBits16Vec b, BitsVec* pairs) {
  const auto half = [&]<int kFirst>() __attribute__((always_inline)) {
    return __builtin_bit_cast(BitsVec, shuffle(a, b, [](int at) {
                                return at / 8 * 8 + kFirst + at % 8 / 2 + at % 2 * 2 * kLanes;
                              }));
  };
  pairs[0] = half.template operator()<0>();
  pairs[1] = half.template operator()<4>();
}

SPLITCORE_INLINE Vec restore_order(Vec first, Vec second, int half) {
  constexpr auto kSource = [](int at) { return at / 8 * 4 + at % 4 + at / 4 % 2 * kLanes; };
  return half == 0
             ? shuffle(first, second, kSource)
             : shuffle(first, second, [](int at) { return decltype(kSource){}(at + kLanes); });
}

// Packed queries are one vector of the rows' scales, then int16 [chunk][kRows][kChunk]. As in
// DecodePanel, the last chunk steps back to end with the row. For peaked queries they are instead
// a vector that starts with infinity, then DecodePanel's own.
template <int kRows>
struct Int8DecodePanel {
  static constexpr int kStep = kLanes / kRows;
  static constexpr int kPassVectors = 8 / kRows;
  static constexpr int kBatchKeys = 8;
  static constexpr int kChunk = 2 * kLanes;
  static constexpr int kRunColumns = 128;  // Between prefetches.

  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int row = 0; row < kRows; ++row) {
      const float* const query = staged + row * pitch;
      const FixedPoint fixed = fixed_point<1>(query, width);
      const Vec unit = fixed.unit;
      if (any(fixed.is_peaked) || __builtin_isfinite(unit[0] * scale) == 0) {
        packed[0] = kInfinity;
        DecodePanel<kRows>::pack_queries(staged, pitch, width, scale, packed + kLanes);
        return;
      }
      for (int lane = row; lane < kLanes; lane += kRows) packed[lane] = unit[0] * scale;

      for (int column = 0; column < width; column += kChunk) {
        const int first = smaller(column, width - kChunk);
        const auto half = [&](int at) {
          return lane_indices() + at >= column ? load(query + at) / unit : Vec{};
        };
        store_as(packed + kLanes + (column / kChunk * kRows + row) * kLanes,
                 round_to_int16(half(first), half(first + kLanes)));
      }
    }
  }

  SPLITCORE_INLINE static void score_chunk(IntVec (&sums)[kStep * kRows], const float* queries,
                                           const std::byte* const (&key)[kStep], int64_t column) {
    BitsVec keys[kStep];
    SPLITCORE_UNROLL
    for (int i = 0; i < kStep; ++i)
      keys[i] = __builtin_bit_cast(BitsVec, load_two_int8_as_16(key[i] + column));
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto query = in_register(load_as<BitsVec>(queries + row * kLanes));
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep; ++i) add_int16_dots(sums[i * kRows + row], query, keys[i]);
    }
  }

  // A lane sums at most 1024 / kLanes products below 2^22, so it cannot overflow.
  static void score(const float* packed, const RowList& keys, const Lookahead& ahead, bool /*add*/,
                    float* scores) noexcept {
    const Vec row_scales = load(packed);
    const float* const queries = packed + kLanes;
    if (packed[0] == kInfinity) {
      DecodePanel<kRows>::template score<Int8Elements>(queries, keys, ahead, false, scores);
      return;
    }
    const int64_t width = keys.width;
    Prefetcher prefetcher(ahead, (keys.count + kStep - 1) / kStep);
    for (int first = 0; first < keys.count; first += kStep, scores += kStep * kRows) {
      prefetcher.advance();
      const std::byte* key[kStep];
      find_rows(keys, first, key);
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
  SPLITCORE_INLINE static void accumulate_columns(const uint32_t* pairs, const auto& values,
                                                  int64_t column, Prefetcher& prefetcher, Vec unit,
                                                  Vec rescale, float* accumulator) {
    IntVec tile[kVectors][kRows] = {};
    for (int64_t first = 0; first < values.count; first += kBatchKeys) {
      prefetcher.advance();
      SPLITCORE_UNROLL
      for (int64_t key = first; key < first + kBatchKeys; key += 2) {
        BitsVec chunks[kVectors];
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; i += 2) {
          interleave(load_two_int8_as_16(values.at(key, column) + i * kLanes),
                     load_two_int8_as_16(values.at(key + 1, column) + i * kLanes), chunks + i);
        }
        SPLITCORE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const BitsVec pair = BitsVec{} + pairs[key * kRows + row];
          SPLITCORE_UNROLL
          for (int i = 0; i < kVectors; ++i) add_int16_dots(tile[i][row], pair, chunks[i]);
        }
      }
    }
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPLITCORE_UNROLL
      for (int i = kVectors - kKept; i < kVectors; ++i) {
        const Vec sums = restore_order(__builtin_convertvector(tile[i & ~1][row], Vec),
                                       __builtin_convertvector(tile[i | 1][row], Vec), i % 2);
        float* const total = accumulator + ((i - (kVectors - kKept)) * kRows + row) * kLanes;
        store(total, multiply_add(sums, splat(unit[row]), load(total) * rescale[row]));
      }
    }
  }

  // units(i) is the vector of weights from index i, in units. A sum of kMaxStripKeys products
  // cannot overflow.
  template <class Units>
  SPLITCORE_INLINE static void accumulate_units(const Units& units, const auto& values,
                                                const Lookahead& ahead, Vec unit, Vec rescale,
                                                float* accumulator) {
    // Entry [key][row] holds the weights of this key and the next; those of odd keys go unused.
    // Keys past the last have weight 0.
    uint32_t pairs[kMaxStripKeys * kRows];
    const auto rounded = [&](int at) {
      return lane_indices() + at < values.count * kRows ? round_to_int32(units(at)) : IntVec{};
    };
    const int batches = (values.count + kBatchKeys - 1) / kBatchKeys;
    for (int i = 0; i < batches * kBatchKeys * kRows; i += kLanes) {
      const auto first = __builtin_bit_cast(BitsVec, rounded(i));
      store_as(pairs + i, (first & 0xFFFF) | __builtin_bit_cast(BitsVec, rounded(i + kRows)) << 16);
    }

    constexpr int kPassColumns = kPassVectors * kLanes;
    const int width = values.width;
    Prefetcher prefetcher(ahead, (width / kPassColumns + width % kPassColumns / kChunk +
                                  vectors_for(width % kChunk)) *
                                     batches);
    int column = 0;
    for (; column + kPassColumns <= width; column += kPassColumns) {
      accumulate_columns<kPassVectors>(pairs, values, column, prefetcher, unit, rescale,
                                       accumulator + column * kRows);
    }
    for (; column + kChunk <= width; column += kChunk) {
      accumulate_columns<2>(pairs, values, column, prefetcher, unit, rescale,
                            accumulator + column * kRows);
    }
    for (; column < width; column += kLanes) {
      accumulate_columns<2, 1>(pairs, values, smaller(column + kLanes, width) - kChunk, prefetcher,
                               unit, rescale, accumulator + column * kRows);
    }
  }

  // Totals are laid out as in DecodePanel.
  SPLITCORE_INLINE static void accumulate_rows(const float* weights, const auto& values,
                                               const Lookahead& ahead, const PanelSoftmax& state,
                                               float* accumulator) {
    const FixedPoint fixed = fixed_point<kRows>(weights, values.count);
    const Vec inverse = 1 / fixed.unit;
    const auto units = [&](int at) { return load(weights + at) * inverse; };
    accumulate_units(units, values, ahead, fixed.unit, load(state.rescale), accumulator);
    if (!any(fixed.is_peaked)) return;

    // Peaked rows get 15 more bits. The others add zeros, and so keep their bits.
    const auto remainders = [&](int at) {
      const Vec remainder = units(at) - __builtin_convertvector(round_to_int32(units(at)), Vec);
      return fixed.is_peaked ? remainder * 32768 : Vec{};
    };
    accumulate_units(remainders, values, {}, fixed.unit / 32768, splat(1), accumulator);
  }

  static void accumulate(const float* weights, const RowList& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    with_row_form<kBatchKeys>(
        values, [&](const auto rows) __attribute__((always_inline)) {
          accumulate_rows(weights, rows, ahead, state, accumulator);
        });
  }
};

template <int kRows>
constexpr void use_integer_decode(PanelKernels& kernels) {
  kernels.pack_int8_queries = Int8DecodePanel<kRows>::pack_queries;
  kernels.score[kInt8Row] = Int8DecodePanel<kRows>::score;
  kernels.accumulate[kInt8Row] = Int8DecodePanel<kRows>::accumulate;
}

constexpr void use_integer_decode(AttentionKernels& table) {
  use_integer_decode<1>(table.decode[0]);
  use_integer_decode<2>(table.decode[1]);
  use_integer_decode<4>(table.decode[2]);
}

}  // namespace
}  // namespace splitcore
