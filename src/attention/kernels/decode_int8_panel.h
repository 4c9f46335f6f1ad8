// Decode kernels for int8 keys and values. They round the queries and the weights to int16 and use
// integer dot products, which take half as many multiply instructions as float32. The instruction
// set must have `add_int16_dots`.
#pragma once

#include "attention/kernels/decode_panel.h"
#include "attention/kernels/prefetcher.h"
#include "attention/kernels/score_layout.h"
#include "rows/kernels/codes.h"

namespace splitcore {
namespace {

// How each row's values are rounded to int16. Lane i is for row i % kRows.
struct FixedPoint {
  // The value that a code of 1 stands for: the largest magnitude divided by 32767. NaN if any value
  // is not finite.
  Vec unit;
  // True if the row is peaked: apart from the largest, its magnitudes have a mean below 128 units.
  // Rounding would then leave them fewer significant bits than bfloat16 has.
  IntVec is_peaked;
};

// Chooses the fixed point for `values`, [count][kRows], which are padded with zeros to a whole
// vector.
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

// Fills pairs[0] and pairs[1] with the 32-bit words (a[i], b[i]). The words are out of order,
// because x86 interleaves fastest within each 16 bytes: pairs[0] gets the first four elements of
// each 16 bytes, and pairs[1] the last four.
SPLITCORE_INLINE void interleave(TwoBits16Vec a, TwoBits16Vec b, BitsVec* pairs) {
  const auto half = [&]<int kFirst>() __attribute__((always_inline)) {
    return __builtin_bit_cast(BitsVec, shuffle(a, b, [](int at) {
                                return at / 8 * 8 + kFirst + at % 8 / 2 + at % 2 * 2 * kLanes;
                              }));
  };
  pairs[0] = half.template operator()<0>();
  pairs[1] = half.template operator()<4>();
}

// Takes two vectors whose lanes are in the order that `interleave` gives, and returns the first or
// second half of the lanes in their original order.
SPLITCORE_INLINE Vec restore_order(Vec first, Vec second, int half) {
  constexpr auto kSource = [](int at) { return at / 8 * 4 + at % 4 + at / 4 % 2 * kLanes; };
  return half == 0
             ? shuffle(first, second, kSource)
             : shuffle(first, second, [](int at) { return decltype(kSource){}(at + kLanes); });
}

// The int8 kernels for a decode panel of kRows rows. Rows of K and V must be dense, and at least
// 2 * kLanes wide. The kernels work on codes, and the driver applies each key's scale.
//
// The packed queries have one of two forms:
// - One vector of factors, in which lane i is the unit of row i % kRows times the scale. Then int16
//   [vector of columns][kRows][kInt16Lanes], with the last vector moved back as in DecodePanel.
// - One vector that starts with infinity, and then DecodePanel's float32 packing. This form is used
//   if any row is peaked, or its factor is not finite.
//
// The accumulator has DecodePanel's layout.
template <int kRows>
struct Int8DecodePanel {
  // The keys that `score` takes together. Their scores fill one vector.
  static constexpr int kGroupKeys = kLanes / kRows;
  // The most vectors of columns that `accumulate` sums in one sweep over the keys.
  static constexpr int kSweepVectors = 8 / kRows;
  static constexpr int kUnrolledKeys = 8;  // Keys that `accumulate` unrolls, with one prefetch.
  static constexpr int kInt16Lanes = 2 * kLanes;
  static constexpr int kUnrolledColumns = 128;  // Columns that `score` unrolls.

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

      for (int column = 0; column < width; column += kInt16Lanes) {
        const int first = smaller(column, width - kInt16Lanes);
        const auto half = [&](int at) {
          return lane_indices() + at >= column ? load(query + at) / unit : Vec{};
        };
        store_as(packed + kLanes + (column / kInt16Lanes * kRows + row) * kLanes,
                 round_to_int16(half(first), half(first + kLanes)));
      }
    }
  }

  // Adds the products of kInt16Lanes columns to `sums`, [key][row], lane by lane.
  SPLITCORE_INLINE static void score_vector(IntVec (&sums)[kGroupKeys * kRows],
                                            const float* queries,
                                            const std::byte* const (&key)[kGroupKeys],
                                            int64_t column) {
    BitsVec keys[kGroupKeys];
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroupKeys; ++i)
      keys[i] = __builtin_bit_cast(BitsVec, load_two_int8_as_16(key[i] + column));
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const auto query = in_register(load_as<BitsVec>(queries + row * kLanes));
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupKeys; ++i) add_int16_dots(sums[i * kRows + row], query, keys[i]);
    }
  }

  // Sets `scores`, [key][kRows], to queries . keys. It writes scores for whole groups of keys.
  // A row has at most 1024 columns, so a lane sums at most 1024 / kLanes products below 2^22, and
  // cannot overflow.
  static void score(const float* packed, const RowList& keys, const Lookahead& ahead, bool /*add*/,
                    float* scores) noexcept {
    const Vec row_scales = load(packed);
    const float* const queries = packed + kLanes;
    if (packed[0] == kInfinity) {
      DecodePanel<kRows>::template score<Int8Elements>(queries, keys, ahead, false, scores);
      return;
    }
    const int64_t width = keys.width;
    Prefetcher prefetcher(ahead, (keys.count + kGroupKeys - 1) / kGroupKeys);
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      prefetcher.advance();
      const std::byte* key[kGroupKeys];
      find_rows(keys, first, key);
      IntVec sums[kGroupKeys * kRows] = {};
      int64_t column = 0;
      for (; column + kUnrolledColumns <= width; column += kUnrolledColumns) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kUnrolledColumns; i += kInt16Lanes) {
          score_vector(sums, queries + (column + i) * kRows / 2, key, column + i);
        }
      }
      for (; column < width; column += kInt16Lanes) {
        score_vector(sums, queries + column * kRows / 2, key,
                     column + kInt16Lanes <= width ? column : width - kInt16Lanes);
      }
      Vec products[kGroupKeys * kRows];
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupKeys * kRows; ++i) {
        products[i] = __builtin_convertvector(sums[i], Vec);
      }
      store(scores, sum_each(products) * row_scales);
    }
  }

  // Makes one sweep over the keys, two at a time, for the kVectors vectors of V that start at
  // `column`. kVectors must be even. Only the last kKept vectors go into the accumulator, and
  // `accumulator` points at the first of those.
  template <int kVectors, int kKept = kVectors>
  SPLITCORE_INLINE static void accumulate_columns(const uint32_t* pairs, const auto& values,
                                                  int64_t column, Prefetcher& prefetcher, Vec unit,
                                                  Vec rescale, float* accumulator) {
    IntVec sums[kVectors][kRows] = {};
    for (int64_t first = 0; first < values.count; first += kUnrolledKeys) {
      prefetcher.advance();
      SPLITCORE_UNROLL
      for (int64_t key = first; key < first + kUnrolledKeys; key += 2) {
        BitsVec value_pairs[kVectors];
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; i += 2) {
          interleave(load_two_int8_as_16(values.at(key, column) + i * kLanes),
                     load_two_int8_as_16(values.at(key + 1, column) + i * kLanes), value_pairs + i);
        }
        SPLITCORE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const BitsVec pair = BitsVec{} + pairs[key * kRows + row];
          SPLITCORE_UNROLL
          for (int i = 0; i < kVectors; ++i) add_int16_dots(sums[i][row], pair, value_pairs[i]);
        }
      }
    }
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPLITCORE_UNROLL
      for (int i = kVectors - kKept; i < kVectors; ++i) {
        const Vec ordered = restore_order(__builtin_convertvector(sums[i & ~1][row], Vec),
                                          __builtin_convertvector(sums[i | 1][row], Vec), i % 2);
        float* const at = accumulator + ((i - (kVectors - kKept)) * kRows + row) * kLanes;
        store(at, multiply_add(ordered, splat(unit[row]), load(at) * rescale[row]));
      }
    }
  }

  // Computes accumulator = accumulator * rescale + unit * (rounded weights . values). units(i)
  // gives the vector of weights that starts at index i of [key][kRows], divided by `unit`. A sum of
  // kMaxStripKeys products cannot overflow.
  template <class Units>
  SPLITCORE_INLINE static void accumulate_units(const Units& units, const auto& values,
                                                const Lookahead& ahead, Vec unit, Vec rescale,
                                                float* accumulator) {
    // Entry [key][row] holds the int16 weights of this key and the next, so only the entries of
    // even keys are used. Keys past the last have weight 0.
    uint32_t pairs[kMaxStripKeys * kRows];
    const auto rounded = [&](int at) {
      return lane_indices() + at < values.count * kRows ? round_to_int32(units(at)) : IntVec{};
    };
    const int iterations = (values.count + kUnrolledKeys - 1) / kUnrolledKeys;
    for (int i = 0; i < iterations * kUnrolledKeys * kRows; i += kLanes) {
      const auto first = __builtin_bit_cast(BitsVec, rounded(i));
      store_as(pairs + i, (first & 0xFFFF) | __builtin_bit_cast(BitsVec, rounded(i + kRows)) << 16);
    }

    constexpr int kSweepColumns = kSweepVectors * kLanes;
    const int width = values.width;
    Prefetcher prefetcher(ahead, (width / kSweepColumns + width % kSweepColumns / kInt16Lanes +
                                  vectors_for(width % kInt16Lanes)) *
                                     iterations);
    int column = 0;
    for (; column + kSweepColumns <= width; column += kSweepColumns) {
      accumulate_columns<kSweepVectors>(pairs, values, column, prefetcher, unit, rescale,
                                        accumulator + column * kRows);
    }
    for (; column + kInt16Lanes <= width; column += kInt16Lanes) {
      accumulate_columns<2>(pairs, values, column, prefetcher, unit, rescale,
                            accumulator + column * kRows);
    }
    for (; column < width; column += kLanes) {
      accumulate_columns<2, 1>(pairs, values, smaller(column + kLanes, width) - kInt16Lanes,
                               prefetcher, unit, rescale, accumulator + column * kRows);
    }
  }

  // Does the work of `accumulate`, where `values` is StridedRows or ListedRows.
  SPLITCORE_INLINE static void accumulate_rows(const float* weights, const auto& values,
                                               const Lookahead& ahead, const PanelSoftmax& state,
                                               float* accumulator) {
    const FixedPoint fixed = fixed_point<kRows>(weights, values.count);
    const Vec inverse = 1 / fixed.unit;
    const auto units = [&](int at) { return load(weights + at) * inverse; };
    accumulate_units(units, values, ahead, fixed.unit, load(state.rescale), accumulator);
    if (!any(fixed.is_peaked)) return;

    // Accumulate again with the rounding errors of the peaked rows' weights, which gives those
    // weights 15 more bits. The other rows add zeros, so their results do not depend on the peaked
    // rows beside them.
    const auto remainders = [&](int at) {
      const Vec remainder = units(at) - __builtin_convertvector(round_to_int32(units(at)), Vec);
      return fixed.is_peaked ? remainder * 32768 : Vec{};
    };
    accumulate_units(remainders, values, {}, fixed.unit / 32768, splat(1), accumulator);
  }

  // Computes accumulator = accumulator * state.rescale + weights . values. `weights` is
  // [key][kRows], and must be zero after the last key, up to a whole vector.
  static void accumulate(const float* weights, const RowList& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    with_row_form<kUnrolledKeys>(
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

// Replaces the table's decode kernels for int8 rows by the ones in this file.
constexpr void use_integer_decode(AttentionKernels& table) {
  use_integer_decode<1>(table.decode[0]);
  use_integer_decode<2>(table.decode[1]);
  use_integer_decode<4>(table.decode[2]);
}

}  // namespace
}  // namespace splitcore
