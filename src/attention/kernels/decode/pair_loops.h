// The loops of the decode products that use dot-product instructions on pairs of 16-bit numbers.
// Those take half as many multiply instructions as float32 does. A pair is two neighbouring columns
// in `score`, and one column of two neighbouring keys in `accumulate`.
#pragma once

#include "attention/kernels/decode/chunk_order.h"
#include "attention/kernels/decode/layout.h"
#include "attention/kernels/decode/mixed_rows.h"
#include "attention/kernels/key_addresses.h"
#include "attention/kernels/prefetcher.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

// The loops for a panel of kRows rows. Rows of K and V must be at least one chunk wide.
//
// kAddDots(sums, a, b) adds the dot product of the two pairs in each lane to a vector of `Sums`.
// `Words` reads K's or V's encoding as 16-bit numbers, and has:
//
//   kBits        The bits that one element takes in memory.
//   Order        The order that `read` gives: see chunk_order.h.
//   read(from)   Converts the kChunkColumns elements at `from`.
//
// The packed queries are one vector of factors for the scores, in which lane i is for row
// i % kRows, and then 16-bit numbers [chunk][kRows][kChunkColumns], mixed as mixed_rows.h
// describes. The last chunk is moved back to end with the row, and has zeros for the columns that
// it repeats.
template <int kRows, class Sums, void (*kAddDots)(Sums&, BitsVec, BitsVec), class Words>
struct PairLoops {
  static constexpr int kGroupKeys = kScoreGroupKeys<kRows>;
  static constexpr int kUnrolledChunks = smaller(8, 128 / kChunkColumns);
  static constexpr int kChunkBytes = kChunkColumns * Words::kBits / 8;
  // The most chunks that `accumulate` sums in one sweep over the keys.
  static constexpr int kSweepChunks = smaller(kRegisters / 4 / kRows, 4);

  // Packs one row's query. narrow(first, second) turns a chunk of floats into 16-bit numbers.
  template <class Narrow>
  SPLITCORE_INLINE static void pack_query(const float* query, int width, int row, float factor,
                                          const Narrow& narrow, float* packed) {
    for (int lane = row; lane < kLanes; lane += kRows) packed[lane] = factor;
    for (int column = 0; column < width; column += kChunkColumns) {
      const int first = smaller(column, width - kChunkColumns);
      const auto new_columns = [&](int at) {
        return lane_indices() + at >= column ? load(query + at) : Vec{};
      };
      Vec chunk[2] = {new_columns(first), new_columns(first + kLanes)};
      put_in_order<typename Words::Order>(chunk);
      store_as(packed + (1 + row) * kLanes + column / 2 * kRows, narrow(chunk[0], chunk[1]));
    }
  }

  // Ends the packing, once all rows are packed.
  SPLITCORE_INLINE static void mix_queries(int width, float* packed) {
    mix_rows<kRows>(packed + kLanes, (width + kChunkColumns - 1) / kChunkColumns);
  }

  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* row, int64_t column) {
    return Words::read(row + bytes_before<Words>(column));
  }

  // Adds the products of one chunk to `sums`, [key][row], lane by lane. It moves `queries` on to
  // the next chunk, and chunk_of(key) reads that of a key. It is chunk `index` of the kChunks
  // that the caller unrolls.
  template <int kChunks, class ChunkOf>
  SPLITCORE_INLINE static void score_chunk(Sums (&sums)[kGroupKeys][kRows], const float*& queries,
                                           int index, Prefetcher& prefetcher,
                                           const ChunkOf& chunk_of) {
    SPLITCORE_UNROLL
    for (int key = 0; key < kGroupKeys; ++key) {
      prefetcher.before_step<kChunks * kGroupKeys, kChunkBytes>(index * kGroupKeys + key);
      const auto words = __builtin_bit_cast(BitsVec, chunk_of(key));
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        kAddDots(sums[key][row], load_as<BitsVec>(queries + row * kLanes), words);
      }
    }
    queries += kRows * kLanes;
  }

  // The bytes that `score` reads, counting those that it reads twice.
  SPLITCORE_INLINE static int64_t bytes_to_score(const RowList& keys) {
    return rounded_up(keys.count, kGroupKeys) *
           bytes_before<Words>(rounded_up(keys.width, kChunkColumns));
  }

  // It writes scores for whole groups of keys.
  static void score(const float* packed, const DecodeRows& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    const int width = keys.width;
    // The keys' repeated columns are zeroed, since an infinity there times a query's zero is NaN.
    TwoBits16Vec is_new{};
    if (const int repeated = -width & (kChunkColumns - 1); repeated != 0) {
      for (int place = 0; place < kChunkColumns; ++place) {
        is_new[place] = Words::Order::column_at(place) >= repeated ? 0xFFFF : 0;
      }
    }
    Prefetcher prefetcher(ahead, bytes_to_score(keys));
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      const std::byte* rows[kGroupKeys];
      find_rows(keys, first, rows);
      Sums sums[kGroupKeys][kRows] = {};
      const float* queries = packed + kLanes;
      const auto add_chunks = [&]<int kChunks>(int64_t first_column)
          __attribute__((always_inline)) {
        SPLITCORE_UNROLL
        for (int i = 0; i < kChunks; ++i) {
          const int64_t column = first_column + i * kChunkColumns;
          score_chunk<kChunks>(sums, queries, i, prefetcher,
                               [&](int key) { return read(rows[key], column); });
        }
      };
      int64_t column = 0;
      for (; column + kUnrolledChunks * kChunkColumns <= width;
           column += kUnrolledChunks * kChunkColumns) {
        add_chunks.template operator()<kUnrolledChunks>(column);
      }
      for (; column + kChunkColumns <= width; column += kChunkColumns) {
        add_chunks.template operator()<1>(column);
      }
      if (column < width) {
        score_chunk<1>(sums, queries, 0, prefetcher,
                       [&](int key) { return read(rows[key], width - kChunkColumns) & is_new; });
      }
      store_scores<kRows>(sums, load(packed), add, scores);
    }
  }

  // Weights as the sweeps take them.
  struct PairedWeights {
    // Sets `weights`, [key][kRows], to zero after the last key, as far as `fill` reads them.
    SPLITCORE_INLINE static void pad(float* weights, int keys) {
      constexpr int kFloats = larger(kUnrolledKeys * kRows, kChunkColumns);
      SPLITCORE_UNROLL
      for (int i = 0; i < kFloats; i += kLanes) store(weights + keys * kRows + i, Vec{});
    }

    // Takes padded weights. narrow(first, second) turns two vectors of them into 16-bit numbers.
    template <class Narrow>
    SPLITCORE_INLINE void fill(const float* weights, int keys, const Narrow& narrow) {
      for (int i = 0; i < rounded_up(keys, kUnrolledKeys) * kRows; i += kChunkColumns) {
        const TwoBits16Vec words = narrow(load(weights + i), load(weights + i + kLanes));
        store_as(pairs + i / 2, shuffle(words, words, [](int at) {
                   return (at / (2 * kRows) * 2 + at % 2) * kRows + at / 2 % kRows;
                 }));
      }
    }

    uint32_t pairs[kMaxStripKeys / 2 * kRows];  // [pair of keys][kRows]
    Vec unit;     // Lane i is the weight that the number 1 stands for in row i.
    Vec rescale;  // Lane i is the factor for what row i has accumulated before.
  };

  // Makes one sweep over the keys, for the kChunks chunks of V that start at `column`. Only the
  // last kKept vectors go into the accumulator, and `accumulator` points at the first of those.
  template <int kChunks, int kKept = 2 * kChunks>
  SPLITCORE_INLINE static void sweep(const PairedWeights& weights, const ValueRows& rows,
                                     int64_t column, Prefetcher& prefetcher, float* accumulator) {
    constexpr int kVectors = 2 * kChunks;
    Sums sums[kRows][kVectors] = {};
    for (int64_t first = 0; first < rows.count; first += kUnrolledKeys) {
      const uint32_t* const pairs = weights.pairs + first / 2 * kRows;
      SPLITCORE_UNROLL
      for (int key = 0; key < kUnrolledKeys; key += 2) {
        prefetcher.before_step<kUnrolledKeys / 2, 2 * kChunks * kChunkBytes>(key / 2);
        BitsVec values[kVectors];
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; i += 2) {
          interleave(read(rows[first + key], column + i * kLanes),
                     read(rows[first + key + 1], column + i * kLanes), values + i);
        }
        SPLITCORE_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const BitsVec pair = BitsVec{} + pairs[key / 2 * kRows + row];
          SPLITCORE_UNROLL
          for (int i = 0; i < kVectors; ++i) kAddDots(sums[row][i], pair, values[i]);
        }
      }
    }
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      Vec floats[kVectors];
      SPLITCORE_UNROLL
      for (int i = 0; i < kVectors; ++i) floats[i] = to_floats(sums[row][i]);
      SPLITCORE_UNROLL
      for (int i = 0; i < kVectors; i += 2) {
        restore_order<InterleavedOrder<typename Words::Order>>(floats + i);
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kKept; ++i) {
        float* const at = accumulator + (i * kRows + row) * kLanes;
        store(at, multiply_add(floats[kVectors - kKept + i], splat(weights.unit[row]),
                               load(at) * weights.rescale[row]));
      }
    }
  }

  // Accumulates the columns [column, end): with sweeps of kChunks chunks while they fit, then with
  // half as many, and so on. Each of the last vectors takes a chunk that ends where it does.
  template <int kChunks = kSweepChunks>
  SPLITCORE_INLINE static void sweep_from(const PairedWeights& weights, const ValueRows& rows,
                                          int column, int end, Prefetcher& prefetcher,
                                          float* accumulator) {
    for (; column + kChunks * kChunkColumns <= end; column += kChunks * kChunkColumns) {
      sweep<kChunks>(weights, rows, column, prefetcher, accumulator + column * kRows);
    }
    if constexpr (kChunks > 1) {
      sweep_from<kChunks / 2>(weights, rows, column, end, prefetcher, accumulator);
    } else {
      for (; column < end; column += kLanes) {
        sweep<1, 1>(weights, rows, smaller(column + kLanes, end) - kChunkColumns, prefetcher,
                    accumulator + column * kRows);
      }
    }
  }

  // The bytes that `sweep_from` reads for this many columns and keys, counted in the same way.
  SPLITCORE_INLINE static int64_t bytes_to_sweep(int columns, int keys) {
    const int64_t chunks = columns / kChunkColumns + vectors_for(columns % kChunkColumns);
    return chunks * kChunkBytes * rounded_up(keys, kUnrolledKeys);
  }
};

}  // namespace
}  // namespace splitcore
