// The decode products for codes that are small whole numbers. They round the queries and the
// weights to int16, and use integer dot products.
#pragma once

#include "attention/kernels/decode/float_products.h"
#include "attention/kernels/decode/integer_words.h"
#include "attention/kernels/decode/pair_loops.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// The unit for rounding each row of `values` to int16: the row's largest magnitude divided by
// 32767, or NaN if it has a value that is not finite. Lane i of the result is for row i % kRows.
// `values` is [count][kRows], padded with zeros to a whole vector.
template <int kRows>
SPLITCORE_INLINE Vec int16_unit(const float* values, int count) {
  Vec top{};
  Vec zero_or_nan{};
  for (int i = 0; i < count * kRows; i += kLanes) {
    top = maximum(magnitude(load(values + i)), top);
    zero_or_nan += load(values + i) * 0;
  }
  top = ScoreLayout<kRows>::greatest(top);
  return maximum(top * (1.0F / 32767), splat(__FLT_MIN__)) + ScoreLayout<kRows>::total(zero_or_nan);
}

// True if a few huge channels of a query leave the others too few bits: if over a quarter of the
// channels that are not zero would have fewer bits than the 8 of bfloat16.
SPLITCORE_INLINE bool has_huge_channels(const float* query, int width, Vec unit) {
  Vec excess{};
  for (int column = 0; column < width; column += kLanes) {
    const Vec size = magnitude(load(query + column));
    excess += size == 0 ? Vec{} : (size < unit * 256 ? splat(1) : Vec{}) - 0.25F;
  }
  return ScoreLayout<1>::total(excess)[0] > 0;
}

// The products for a panel of kRows rows. `Words` is one of the types in integer_words.h.
//
// The sums cannot overflow. Each product is below 2^22, and a lane adds at most 512 of
// them for a score, and kMaxStripKeys for a column of V.
//
// If any query has huge channels, or a factor that is not finite, the scores are taken in float32.
// The packed queries are then one vector that starts with infinity, followed by FloatProducts'
// packing.
template <int kRows, class Words, bool kBlockScaled, auto kAddInt16Dots>
struct IntegerProducts {
  using Loops = PairLoops<kRows, IntVec, kAddInt16Dots, Words>;
  using Floats = FloatProducts<kRows, typename Words::Elements, kBlockScaled>;
  using PairedWeights = typename Loops::PairedWeights;
  static constexpr int kGroupKeys = Loops::kGroupKeys;
  static constexpr int kBlock = Scaling::kBlockWidth;

  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int row = 0; row < kRows; ++row) {
      const float* const query = staged + row * pitch;
      const Vec unit = int16_unit<1>(query, width);
      const float factor = unit[0] * scale * Words::kFactor;
      if (has_huge_channels(query, width, unit) || __builtin_isfinite(factor) == 0) {
        packed[0] = kInfinity;
        Floats::pack_queries(staged, pitch, width, scale, packed + kLanes);
        return;
      }
      const auto narrow = [&](Vec first, Vec second) {
        return round_to_int16(first / unit, second / unit);
      };
      Loops::pack_query(query, width, row, factor, narrow, packed);
    }
    Loops::mix_queries(width, packed);
  }

  // Returns one key's products over one MX block, as `unmix` leaves them.
  SPLITCORE_INLINE static IntVec score_block(const float* packed, const std::byte* key,
                                             int64_t column) {
    BitsVec words[kBlock / kChunkColumns];
    SPLITCORE_UNROLL
    for (int i = 0; i < kBlock / kChunkColumns; ++i) {
      words[i] = __builtin_bit_cast(BitsVec, Loops::read(key, column + i * kChunkColumns));
    }
    const float* const queries = packed + kLanes + column * kRows / 2;
    IntVec dots[kRows];
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      dots[row] = int16_dots(load_as<BitsVec>(queries + row * kLanes), words[0]);
      SPLITCORE_UNROLL
      for (int i = 1; i < kBlock / kChunkColumns; ++i) {
        kAddInt16Dots(dots[row], load_as<BitsVec>(queries + (i * kRows + row) * kLanes), words[i]);
      }
    }
    return unmix<kRows>(dots);
  }

  SPLITCORE_INLINE static void score_blocks(const float* packed, const DecodeRows& keys,
                                            const Lookahead& ahead, bool add, float* scores) {
    const int64_t blocks = keys.width / kBlock;
    Prefetcher prefetcher(ahead, Loops::bytes_to_score(keys));
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      const std::byte* rows[kGroupKeys];
      find_rows(keys, first, rows);
      const float* const scales = keys.block_scales + first * blocks;
      Vec terms[kGroupKeys] = {};
      for (int64_t block = 0; block < blocks; ++block) {
        SPLITCORE_UNROLL
        for (int key = 0; key < kGroupKeys; ++key) {
          prefetcher.before_step<kGroupKeys, kBlock * Words::kBits / 8>(key);
          add_product(terms[key], to_floats(score_block(packed, rows[key], block * kBlock)),
                      splat(scales[key * blocks + block]));
        }
      }
      store_scores<kRows>(terms, load(packed), add, scores);
    }
  }

  static void score(const float* packed, const DecodeRows& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    if (packed[0] == kInfinity) {
      Floats::score(packed + kLanes, keys, ahead, add, scores);
    } else if constexpr (kBlockScaled) {
      score_blocks(packed, keys, ahead, add, scores);
    } else {
      Loops::score(packed, keys, ahead, add, scores);
    }
  }

  // Lane i is true if row i % kRows of the accumulator has no sum as large as least[i % kRows] in
  // the columns [column, end). Usually the first vector of each row settles that.
  SPLITCORE_INLINE static IntVec has_only_sums_below(Vec least, const float* accumulator,
                                                     int column, int end) {
    IntVec rows{};
    for (int row = 0; row < kRows; ++row) {
      const auto has_large_sum = [&](int at) {
        return any(~(magnitude(load(accumulator + at * kRows + row * kLanes)) < least[row]));
      };
      int at = column;
      while (at < end && !has_large_sum(at)) at += kLanes;
      if (at >= end) rows |= lane_indices() % kRows == row;
    }
    return rows;
  }

  // The rounding errors of a strip's weights, in units. Lane i is for row i % kRows.
  class RoundingErrors {
   public:
    SPLITCORE_INLINE void add(Vec errors) {
      sum_ += errors;
      sum_of_sizes_ += magnitude(errors);
    }

    // The most that they can change a sum, if no code of V exceeds 1. Errors that mostly
    // have one sign do not cancel between strips, so they count for each of a segment's 256 strips.
    SPLITCORE_INLINE Vec bound() const {
      const Vec sizes = ScoreLayout<kRows>::total(sum_of_sizes_);
      return magnitude(ScoreLayout<kRows>::total(sum_)) > sizes * 0.75F ? sizes * 256 : sizes;
    }

   private:
    Vec sum_{};
    Vec sum_of_sizes_{};
  };

  // Accumulates the columns [column, end) with these weights, which it pads.
  //
  // The weights' rounding errors are proportional to the largest weight. They show if that weight
  // adds little to the sums, as when it belongs to an attention sink whose V is near zero. So if a
  // row's errors could reach 2^-10 of its largest sum, which is float16's last place, a second pass
  // accumulates them too.
  SPLITCORE_INLINE static void accumulate_columns(float* weights, const ValueRows& rows, int column,
                                                  int end, Prefetcher& prefetcher,
                                                  const PanelSoftmax& state, float* accumulator) {
    PairedWeights::pad(weights, rows.count);
    const Vec unit = int16_unit<kRows>(weights, rows.count);
    const Vec inverse = 1 / unit;
    const auto error_of = [&](Vec weight) {
      const Vec units = weight * inverse;
      return units - to_floats(round_to_int32(units));
    };
    RoundingErrors errors;
    PairedWeights paired;
    paired.fill(weights, rows.count, [&](Vec first, Vec second) {
      errors.add(error_of(first));
      errors.add(error_of(second));
      return round_to_int16(first * inverse, second * inverse);
    });
    paired.unit = unit * Words::kFactor;
    paired.rescale = load(state.rescale);
    const Vec worst_error = errors.bound() * Words::kLargest * paired.unit;

    // Both passes share one loop, so that the sweeps are compiled once.
    for (bool is_second = false;; is_second = true) {
      Prefetcher of_pass = is_second ? Prefetcher({}, 1) : prefetcher;
      Loops::sweep_from(paired, rows, column, end, of_pass, accumulator);
      if (is_second) return;
      prefetcher = of_pass;
      const IntVec is_rough = has_only_sums_below(worst_error * 1024, accumulator, column, end);
      if (!any(is_rough)) return;

      // The other rows add zeros, so that their results do not depend on the rows beside them.
      const auto remainder = [&](Vec weight) {
        return is_rough ? error_of(weight) * 32768 : Vec{};
      };
      paired.fill(weights, rows.count, [&](Vec first, Vec second) {
        return round_to_int16(remainder(first), remainder(second));
      });
      paired.unit /= 32768;
      paired.rescale = splat(1);
    }
  }

  // Sets `scaled` to `weights`, [key][kRows], times each key's scale for one block.
  SPLITCORE_INLINE static void scale_weights(const float* weights, const float* scales,
                                             int64_t blocks, int keys, float* scaled) {
    using Layout = ScoreLayout<kRows>;
    for (int key = 0; key < keys; key += Layout::kKeys) {
      Vec of_lanes = splat(scales[key * blocks]);
      SPLITCORE_UNROLL
      for (int i = 1; i < Layout::kKeys; ++i) {
        of_lanes = Layout::lane_keys() == i ? splat(scales[(key + i) * blocks]) : of_lanes;
      }
      store(scaled + key * kRows, load(weights + key * kRows) * of_lanes);
    }
  }

  static void accumulate(float* weights, const DecodeRows& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    const ValueRows rows(values);
    if constexpr (kBlockScaled) {
      const int blocks = values.width / kBlock;
      Prefetcher prefetcher(ahead, blocks * Loops::bytes_to_sweep(kBlock, rows.count));
      for (int block = 0; block < blocks; ++block) {
        alignas(64) float scaled[(kMaxStripKeys + kScoreSlackKeys) * kRows];
        scale_weights(weights, values.block_scales + block, blocks, rows.count, scaled);
        accumulate_columns(scaled, rows, block * kBlock, (block + 1) * kBlock, prefetcher, state,
                           accumulator);
      }
    } else {
      Prefetcher prefetcher(ahead, Loops::bytes_to_sweep(values.width, rows.count));
      accumulate_columns(weights, rows, 0, values.width, prefetcher, state, accumulator);
    }
  }
};

template <auto kAddInt16Dots>
constexpr DecodeTable make_integer_decode() {
  DecodeTable table{.least_width = kChunkColumns, .plain = {}, .block_scaled = {}};
  const auto add = [&]<class Words, bool kBlockScaled>(DecodeProducts* products) {
    fill_sizes(products, []<int kRows> {
      return IntegerProducts<kRows, Words, kBlockScaled, kAddInt16Dots>{};
    });
  };
  add.template operator()<Int8Words, false>(table.plain[kInt8Row]);
  add.template operator()<Int4Words, false>(table.plain[kInt4PairRow]);
  add.template operator()<Float4E2M1Words, true>(table.block_scaled[kFloat4PairRow]);
  return table;
}

}  // namespace
}  // namespace splitcore
