// The decode products in float32, which every instruction set has.
#pragma once

#include <type_traits>

#include "attention/kernels/decode/float_chunks.h"
#include "attention/kernels/decode/layout.h"
#include "attention/kernels/decode/mixed_rows.h"
#include "attention/kernels/key_addresses.h"
#include "attention/kernels/prefetcher.h"
#include "rows/kernels/convert.h"
#include "rows/kernels/encodings.h"

namespace splitcore {
namespace {

// Multiplies `staged`, [kRows][pitch], by `scale`, and stores it in `packed` in the accumulator's
// layout, except that each whole chunk is in `Order` and that the rows are mixed (see
// mixed_rows.h). The columns that the last vector repeats are set to zero, so that they count only
// once.
template <int kRows, class Order>
void pack_float_queries(const float* staged, int pitch, int width, float scale,
                        float* packed) noexcept {
  for (int row = 0; row < kRows; ++row, staged += pitch) {
    float* const of_row = packed + row * kLanes;
    int column = 0;
    for (; column + kChunkColumns <= width; column += kChunkColumns) {
      Vec chunk[2] = {load(staged + column) * scale, load(staged + column + kLanes) * scale};
      put_in_order<Order>(chunk);
      store(of_row + column * kRows, chunk[0]);
      store(of_row + (column + kLanes) * kRows, chunk[1]);
    }
    for (; column < width; column += kLanes) {
      const int first = moved_back(column, width);
      store(of_row + column * kRows,
            lane_indices() + first >= column ? load(staged + first) * scale : Vec{});
    }
  }
  mix_rows<kRows>(packed, vectors_for(width));
}

// The products for a panel of kRows rows. `Elements` is the type that reads K's or V's encoding.
// They take whole chunks while those fit, and the last columns one vector at a time.
template <int kRows, class Elements, bool kBlockScaled>
struct FloatProducts {
  using Chunks = FloatChunks<Elements>;

  static constexpr int kGroupKeys = kScoreGroupKeys<kRows>;
  static constexpr int kUnrolledChunks = smaller(4, 64 / kChunkColumns);  // In `score`.
  static constexpr int kVectorBytes = kLanes * Elements::kBits / 8;
  // The most vectors of columns that `accumulate` sums in one sweep over the keys.
  static constexpr int kSweepVectors = smaller(kRegisters / 2 / kRows, 8);

  static constexpr PackQueries pack_queries = pack_float_queries<kRows, typename Chunks::Order>;

  // Multiplies the packed queries by the scales of an MX block along the tokens. Of the encodings
  // with these products, only E4M3 has such blocks, and its chunks are in order.
  static bool scale_queries(
      const float* packed, const float* factors, int width,
      float* scaled) noexcept requires std::is_same_v<Elements, Float8E4M3Elements> &&
      (!kBlockScaled) {
    for (int column = 0; column < width; column += kLanes) {
      const Vec of_columns = load(factors + moved_back(column, width));
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int at = column * kRows + row * kLanes;
        store(scaled + at, load(packed + at) * of_columns);
      }
    }
    return all_finite(scaled, rounded_up(width, kLanes) * kRows);
  }

  // Reads the chunk that starts at `column` of a key's row, and applies its MX scale.
  SPLITCORE_INLINE static void read_chunk(const std::byte* row, const float* row_scales,
                                          uint64_t column, Vec* chunk) {
    Chunks::read(row + bytes_before<Elements>(column), chunk);
    if constexpr (kBlockScaled) {
      const Vec scale = splat(row_scales[column / Scaling::kBlockWidth]);
      chunk[0] *= scale;
      chunk[1] *= scale;
    }
  }

  // The rows of one group of keys, and their MX scales.
  struct KeyGroup {
    const std::byte* rows[kGroupKeys];
    const float* scales;  // [kGroupKeys][blocks]
    int64_t blocks;
  };

  // Adds the products of one chunk to `sums`, [key][row], lane by lane. It converts only two keys
  // at a time, so that 16 registers are enough. It is chunk `index` of the kChunks that the caller
  // unrolls.
  template <int kChunks>
  SPLITCORE_INLINE static void score_chunk(Vec (&sums)[kGroupKeys][kRows], const float* packed,
                                           const KeyGroup& group, int64_t column, int index,
                                           Prefetcher& prefetcher) {
    SPLITCORE_UNROLL
    for (int key = 0; key < kGroupKeys; key += 2) {
      prefetcher.before_step<kChunks * kGroupKeys / 2, 4 * kVectorBytes>(
          (index * kGroupKeys + key) / 2);
      Vec chunks[2][2];
      SPLITCORE_UNROLL
      for (int i = 0; i < 2; ++i) {
        read_chunk(group.rows[key + i], group.scales + (key + i) * group.blocks, column, chunks[i]);
      }
      SPLITCORE_UNROLL
      for (int at = 0; at < 2 * kRows; ++at) {
        const Vec query = load(packed + column * kRows + at * kLanes);
        add_product(sums[key][at % kRows], query, chunks[0][at / kRows]);
        add_product(sums[key + 1][at % kRows], query, chunks[1][at / kRows]);
      }
    }
  }

  // The same for one vector. The keys' repeated columns are zeroed, since an infinity there times a
  // query's zero would give NaN.
  SPLITCORE_INLINE static void score_vector(Vec (&sums)[kGroupKeys][kRows], const float* packed,
                                            const KeyGroup& group, int column, int width) {
    const int first = moved_back(column, width);
    const IntVec is_new = lane_indices() + first >= column;
    SPLITCORE_UNROLL
    for (int key = 0; key < kGroupKeys; ++key) {
      const Vec read = Elements::read(group.rows[key] + bytes_before<Elements>(first));
      const Vec vector = is_new ? read / Chunks::kFactor : Vec{};
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        add_product(sums[key][row], load(packed + column * kRows + row * kLanes), vector);
      }
    }
  }

  // It writes scores for whole groups of keys.
  static void score(const float* packed, const DecodeRows& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    const int width = keys.width;
    Prefetcher prefetcher(
        ahead, int64_t{kVectorBytes} * vectors_for(width) * rounded_up(keys.count, kGroupKeys));
    KeyGroup group{{}, keys.block_scales, kBlockScaled ? width / Scaling::kBlockWidth : 0};
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      find_rows(keys, first, group.rows);
      Vec sums[kGroupKeys][kRows] = {};
      int64_t column = 0;
      for (; column + kUnrolledChunks * kChunkColumns <= width;
           column += kUnrolledChunks * kChunkColumns) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kUnrolledChunks; ++i) {
          score_chunk<kUnrolledChunks>(sums, packed, group, column + i * kChunkColumns, i,
                                       prefetcher);
        }
      }
      for (; column + kChunkColumns <= width; column += kChunkColumns) {
        score_chunk<1>(sums, packed, group, column, 0, prefetcher);
      }
      for (; !kBlockScaled && column < width; column += kLanes) {
        prefetcher.advance(kGroupKeys * kVectorBytes);
        score_vector(sums, packed, group, static_cast<int>(column), width);
      }
      store_scores<kRows>(sums, splat(Chunks::kFactor), add, scores);
      group.scales += kGroupKeys * group.blocks;
    }
  }

  // What all the sweeps of one call of `accumulate` share.
  struct Strip {
    const float* weights;
    const ValueRows& rows;
    const float* scales;  // [key][blocks]
    int64_t blocks;
    int width;
    const PanelSoftmax& state;
    float* accumulator;
  };

  // Makes one sweep over the keys, for the kVectors vectors of V that start at `column`.
  template <int kVectors>
  SPLITCORE_INLINE static void sweep(const Strip& strip, int column, Prefetcher& prefetcher) {
    const int64_t first = kVectors == 1 ? moved_back(column, strip.width) : column;
    Vec sums[kRows][kVectors] = {};
    const auto add_key = [&](int64_t key) __attribute__((always_inline)) {
      Vec vectors[kVectors];
      if constexpr (kVectors == 1) {
        vectors[0] = Elements::read(strip.rows[key] + bytes_before<Elements>(first));
      } else {
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; i += 2) {
          read_chunk(strip.rows[key], strip.scales + key * strip.blocks, first + i * kLanes,
                     vectors + i);
        }
      }
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec weight = splat(strip.weights[key * kRows + row]);
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; ++i) add_product(sums[row][i], weight, vectors[i]);
      }
    };
    int64_t key = 0;
    for (; key + kUnrolledKeys <= strip.rows.count; key += kUnrolledKeys) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kUnrolledKeys; ++i) {
        prefetcher.before_step<kUnrolledKeys, kVectors * kVectorBytes>(i);
        add_key(key + i);
      }
    }
#pragma GCC unroll 1  // Otherwise g++ copies the body seven times.
    for (; key < strip.rows.count; ++key) add_key(key);

    constexpr float kFactor = kVectors == 1 ? 1 : Chunks::kFactor;
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SPLITCORE_UNROLL
      for (int i = 0; i + 1 < kVectors; i += 2) {
        restore_order<typename Chunks::Order>(sums[row] + i);
      }
      const Vec rescale = splat(strip.state.rescale[row]);
      SPLITCORE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        float* const at = strip.accumulator + (column + i * kLanes) * kRows + row * kLanes;
        store(at, multiply_add(load(at), rescale, sums[row][i] * kFactor));
      }
    }
  }

  // Accumulates the columns from `column` on: with sweeps of kVectors vectors while they fit, then
  // with half as many, and so on. The sweeps of one vector include the last, moved-back vector.
  template <int kVectors>
  SPLITCORE_INLINE static void sweep_from(const Strip& strip, int column, Prefetcher& prefetcher) {
    const int end = kVectors == 1 ? strip.width : strip.width - kVectors * kLanes + 1;
    for (; column < end; column += kVectors * kLanes) sweep<kVectors>(strip, column, prefetcher);
    if constexpr (kVectors > (kBlockScaled ? 2 : 1)) {
      sweep_from<kVectors / 2>(strip, column, prefetcher);
    }
  }

  // NOLINTNEXTLINE(readability-non-const-parameter): other kernels of this type write `weights`.
  static void accumulate(float* weights, const DecodeRows& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    const int width = values.width;
    Prefetcher prefetcher(ahead, int64_t{kVectorBytes} * vectors_for(width) * values.count);
    const ValueRows rows(values);
    const int64_t blocks = kBlockScaled ? width / Scaling::kBlockWidth : 0;
    sweep_from<kSweepVectors>(
        {weights, rows, values.block_scales, blocks, width, state, accumulator}, 0, prefetcher);
  }
};

constexpr DecodeTable make_float_decode() {
  DecodeTable table{.least_width = kLanes, .plain = {}, .block_scaled = {}};
  const auto add_plain = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    fill_sizes(table.plain[encoding],
               []<int kRows> { return FloatProducts<kRows, Elements, false>{}; });
  };
  for_each_float(add_plain);
  for_each_per_token_code(add_plain);
  fill_sizes(table.block_scaled[kFloat8E4M3Row],
             []<int kRows> { return FloatProducts<kRows, Float8E4M3Elements, true>{}; });
  fill_sizes(table.block_scaled[kFloat4PairRow], []<int kRows> {
    return FloatProducts<kRows, PairedNibbleElements<Float4E2M1Codes>, true>{};
  });
  return table;
}

}  // namespace
}  // namespace splitcore
