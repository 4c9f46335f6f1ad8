// The decode products for 8-bit and 4-bit floats on AVX-512, which convert the codes to bfloat16 by
// table look-ups. A row must be a whole number of wide chunks: see tabled_codes.h.
#pragma once

#include <type_traits>

#include "attention/kernels/decode/bfloat16_products.h"
#include "attention/kernels/decode/tabled_codes.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// The first and the second bfloat16 of each 32-bit word.
SPLITCORE_INLINE Vec low_of(BitsVec words) { return from_bits(words << 16); }
SPLITCORE_INLINE Vec high_of(BitsVec words) { return from_bits(words & 0xFFFF0000); }

// The products for a panel of kRows rows. `Codes` is one of the types in tabled_codes.h.
//
// The scores are bfloat16 dot products, which are exact if the queries are bfloat16. The packed
// queries are one vector of factors for the scores, in which lane i is for row i % kRows, and then
// the mixed queries as [vector][kRows][kChunkColumns], in the order of `Codes`.
//
// The sums of V are taken in float32, because a weight times a scale is not a bfloat16.
template <int kRows, class Codes, bool kBlockScaled, auto kAddDots>
struct TabledProducts {
  static constexpr int kGroupKeys = kScoreGroupKeys<kRows>;
  static constexpr int kWideBytes = kWideColumns * Codes::kBits / 8;

  // The power of two that a query takes from the softmax scale. The scores take the rest.
  //
  // K's scales are applied after the products, which could overflow or vanish although the score
  // does not. So the query's largest magnitude is also kept between 2^-64 and 2^65.
  SPLITCORE_INLINE static float factor_for(const float* query, int width, float scale) {
    Vec top{};
    for (int column = 0; column < width; column += kLanes) {
      top = maximum(magnitude(load(query + column)), top);
    }
    const float size = power_of_two_in(ScoreLayout<1>::greatest(top)[0]);
    const float factor = power_of_two_in(scale);
    if (size * factor > 0x1p64F) return 0x1p64F / size;
    return size * factor < 0x1p-64F ? 0x1p-64F / size : factor;
  }

  // Converts a wide chunk of floats to bfloat16 in the order of `Codes`.
  SPLITCORE_INLINE static void narrow(const float* from, BitsVec (&words)[2]) {
    const TwoBits16Vec first = top_halves(load(from), load(from + kLanes));
    const TwoBits16Vec second = top_halves(load(from + 2 * kLanes), load(from + 3 * kLanes));
    words[0] = __builtin_bit_cast(
        BitsVec, shuffle(first, second, [](int at) { return Codes::column_at(at); }));
    words[1] = __builtin_bit_cast(BitsVec, shuffle(first, second, [](int at) {
                                    return Codes::column_at(at + kChunkColumns);
                                  }));
  }

  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int row = 0; row < kRows; ++row, staged += pitch) {
      const float factor = factor_for(staged, width, scale);
      for (int lane = row; lane < kLanes; lane += kRows) packed[lane] = scale / factor;
      for (int column = 0; column < width; column += kWideColumns) {
        float scaled[kWideColumns];
        SPLITCORE_UNROLL
        for (int i = 0; i < kWideColumns; i += kLanes) {
          store(scaled + i, load(staged + column + i) * factor);
        }
        BitsVec words[2];
        narrow(scaled, words);
        float* const to = packed + (1 + row) * kLanes + column / 2 * kRows;
        store_as(to, words[0]);
        store_as(to + kRows * kLanes, words[1]);
      }
    }
    mix_rows<kRows>(packed + kLanes, width / kChunkColumns);
  }

  static bool scale_queries(const float* packed, const float* factors, int width,
                            float* scaled) noexcept requires(!kBlockScaled) {
    store(scaled, load(packed));
    IntVec is_finite = ~IntVec{};
    for (int column = 0; column < width; column += kWideColumns) {
      BitsVec of_columns[2];
      narrow(factors + column, of_columns);
      SPLITCORE_UNROLL
      for (int i = 0; i < 2 * kRows; ++i) {
        const int at = (1 + i) * kLanes + column / 2 * kRows;
        const auto queries = load_as<BitsVec>(packed + at);
        const Vec low = low_of(queries) * low_of(of_columns[i / kRows]);
        const Vec high = high_of(queries) * high_of(of_columns[i / kRows]);
        is_finite &= magnitude(low) + magnitude(high) < kInfinity;
        store_as(scaled + at, bits_of(low) >> 16 | (bits_of(high) & 0xFFFF0000));
      }
    }
    return !any(~is_finite);
  }

  // The scales of a wide chunk's two MX blocks, each in its half of the lanes.
  SPLITCORE_INLINE static Vec spread_scales(const float* scales) {
    return lane_indices() < kLanes / 2 ? splat(scales[0]) : splat(scales[1]);
  }

  // Adds one key's products over one wide chunk to its mixed sums.
  SPLITCORE_INLINE static void score_chunk(Vec (&sums)[kRows], const float* queries,
                                           const std::byte* codes) {
    BitsVec words[2];
    Codes::read(codes, words);
    SPLITCORE_UNROLL
    for (int at = 0; at < 2 * kRows; ++at) {
      kAddDots(sums[at % kRows], load_as<BitsVec>(queries + at * kLanes), words[at / kRows]);
    }
  }

  // It writes scores for whole groups of keys.
  static void score(const float* packed, const DecodeRows& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    const int64_t chunks = keys.width / kWideColumns;
    Prefetcher prefetcher(ahead, rounded_up(keys.count, kGroupKeys) * chunks * kWideBytes);
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      const std::byte* rows[kGroupKeys];
      find_rows(keys, first, rows);
      // Block-scaled products are unmixed and scaled after each chunk, and others only at the end.
      std::conditional_t<kBlockScaled, Vec, Vec[kRows]> sums[kGroupKeys] = {};
      for (int64_t chunk = 0; chunk < chunks; ++chunk) {
        const float* const queries = packed + (1 + 2 * kRows * chunk) * kLanes;
        SPLITCORE_UNROLL
        for (int key = 0; key < kGroupKeys; ++key) {
          prefetcher.before_step<kGroupKeys, kWideBytes>(key);
          const std::byte* const codes = rows[key] + chunk * kWideBytes;
          if constexpr (kBlockScaled) {
            Vec of_chunk[kRows] = {};
            score_chunk(of_chunk, queries, codes);
            add_product(sums[key], unmix<kRows>(of_chunk),
                        spread_scales(keys.block_scales + 2 * ((first + key) * chunks + chunk)));
          } else {
            score_chunk(sums[key], queries, codes);
          }
        }
      }
      store_scores<kRows>(sums, load(packed), add, scores);
    }
  }

  // Makes one sweep over the keys, for wide chunk `chunk` of V.
  SPLITCORE_INLINE static void sweep(const float* weights, const ValueRows& rows,
                                     const DecodeRows& values, int64_t chunk,
                                     Prefetcher& prefetcher, Vec (&sums)[kRows][4]) {
    const int64_t blocks = values.width / Scaling::kBlockWidth;
    const auto add_key = [&](int64_t key) __attribute__((always_inline)) {
      BitsVec words[2];
      Codes::read(rows[key] + chunk * kWideBytes, words);
      Vec floats[4];
      SPLITCORE_UNROLL
      for (int i = 0; i < 4; ++i) {
        floats[i] = i % 2 == 0 ? low_of(words[i / 2]) : high_of(words[i / 2]);
        if constexpr (kBlockScaled) {
          floats[i] *= spread_scales(values.block_scales + key * blocks + 2 * chunk);
        }
      }
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec weight = splat(weights[key * kRows + row]);
        SPLITCORE_UNROLL
        for (int i = 0; i < 4; ++i) add_product(sums[row][i], weight, floats[i]);
      }
    };
    int64_t key = 0;
    for (; key + kUnrolledKeys <= rows.count; key += kUnrolledKeys) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kUnrolledKeys; ++i) {
        prefetcher.before_step<kUnrolledKeys, kWideBytes>(i);
        add_key(key + i);
      }
    }
#pragma GCC unroll 1  // Otherwise g++ copies the body seven times.
    for (; key < rows.count; ++key) add_key(key);
  }

  // The order of one MX block's columns, if its halves of the two vectors are laid end to end.
  struct BlockOrder {
    static constexpr int column_at(int place) {
      return Codes::column_at(place / kLanes * kChunkColumns + place % kLanes);
    }
  };

  // Puts the columns of four vectors from `sweep` in order.
  SPLITCORE_INLINE static void restore_columns(Vec (&sums)[4]) {
    // Each half of the columns lies in one half of all four vectors.
    Vec halves[2][2];
    SPLITCORE_UNROLL
    for (int i = 0; i < 2; ++i) {
      halves[0][i] =
          shuffle(sums[2 * i], sums[2 * i + 1], [](int at) { return at / 2 + at % 2 * kLanes; });
      halves[1][i] = shuffle(sums[2 * i], sums[2 * i + 1],
                             [](int at) { return (kLanes + at) / 2 + at % 2 * kLanes; });
    }
    SPLITCORE_UNROLL
    for (int half = 0; half < 2; ++half) {
      restore_order<BlockOrder>(halves[half]);
      sums[2 * half] = halves[half][0];
      sums[2 * half + 1] = halves[half][1];
    }
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): other kernels of this type write `weights`.
  static void accumulate(float* weights, const DecodeRows& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    const int64_t chunks = values.width / kWideColumns;
    Prefetcher prefetcher(ahead, values.count * chunks * kWideBytes);
    const ValueRows rows(values);
    for (int64_t chunk = 0; chunk < chunks; ++chunk, accumulator += kWideColumns * kRows) {
      Vec sums[kRows][4] = {};
      sweep(weights, rows, values, chunk, prefetcher, sums);
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        restore_columns(sums[row]);
        SPLITCORE_UNROLL
        for (int i = 0; i < 4; ++i) {
          float* const at = accumulator + (i * kRows + row) * kLanes;
          store(at, multiply_add(load(at), splat(state.rescale[row]), sums[row][i]));
        }
      }
    }
  }
};

template <auto kAddDots>
constexpr DecodeTable make_tabled_decode() {
  DecodeTable table{
      .least_width = kWideColumns, .width_multiple = kWideColumns, .plain = {}, .block_scaled = {}};
  const auto add = [&]<class Codes, bool kBlockScaled>(DecodeProducts* products) {
    fill_sizes(products,
               []<int kRows> { return TabledProducts<kRows, Codes, kBlockScaled, kAddDots>{}; });
  };
  add.template operator()<TabledE4M3, false>(table.plain[kFloat8E4M3Row]);
  add.template operator()<TabledE5M2, false>(table.plain[kFloat8E5M2Row]);
  add.template operator()<TabledE2M1, false>(table.plain[kFloat4PairRow]);
  add.template operator()<TabledE4M3, true>(table.block_scaled[kFloat8E4M3Row]);
  add.template operator()<TabledE2M1, true>(table.block_scaled[kFloat4PairRow]);
  return table;
}

}  // namespace
}  // namespace splitcore
