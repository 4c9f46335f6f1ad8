// Decode: panels of a few rows, with the width in the vector lanes. K and V are read where they
// lie and widened in registers.
#pragma once

#include "attention/kernels/key_addresses.h"
#include "attention/kernels/prefetcher.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

// Packed queries and totals are both [chunk][kRows][kLanes]. A row is read in chunks of one
// vector. Where the width is no multiple of that, the last chunk steps back to overlap the one
// before, so nothing past the row is read.
template <int kRows>
struct DecodePanel {
  // Two FMA pipes of latency 4 need 8 accumulators. A step of keys fills whole vectors of scores.
  static constexpr int kStep = larger(8, kLanes) / kRows;
  static constexpr int kPassChunks = smaller(kRegisters / 2 / kRows, 8);
  static constexpr int kChunkFloats = kRows * kLanes;
  // Between prefetches: columns while scoring, and keys while accumulating.
  static constexpr int kRunColumns = smaller(8 * kLanes, 64);
  static constexpr int kPrefetchKeys = 8;

  SPLITCORE_INLINE static int last_chunk_column(int width) { return larger(width - kLanes, 0); }

  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int column = 0; column < width; column += kLanes, packed += kChunkFloats) {
      const int first = smaller(column, last_chunk_column(width));
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        store(packed + row * kLanes, lane_indices() + first >= column
                                         ? load(staged + row * pitch + first) * scale
                                         : Vec{});
      }
    }
  }

  template <class Elements>
  SPLITCORE_INLINE static void score_chunk(Vec (&sums)[kStep * kRows], const float* queries,
                                           const std::byte* const (&key)[kStep], int64_t column,
                                           IntVec is_new = ~IntVec{}) {
    Vec keys[kStep];
    SPLITCORE_UNROLL
    for (int i = 0; i < kStep; ++i)
      keys[i] = is_new ? Elements::read(key[i] + bytes_before<Elements>(column)) : Vec{};
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec query = load(queries + row * kLanes);
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep; ++i) {
        add_product(sums[i * kRows + row], query, keys[i]);
      }
    }
  }

  template <class Elements>
  static void score(const float* packed, const RowList& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    const int64_t whole = keys.width / kLanes * kLanes;
    const int64_t in_runs = keys.width / kRunColumns * kRunColumns;
    const int steps_per_key = (keys.width + kRunColumns - 1) / kRunColumns;
    Prefetcher prefetcher(ahead, (keys.count + kStep - 1) / kStep * steps_per_key);
    for (int first = 0; first < keys.count; first += kStep, scores += kStep * kRows) {
      const std::byte* key[kStep];
      find_rows(keys, first, key);
      Vec sums[kStep * kRows] = {};
      int64_t column = 0;
      for (; column < in_runs; column += kRunColumns) {
        prefetcher.advance();
        SPLITCORE_UNROLL
        for (int i = 0; i < kRunColumns; i += kLanes) {
          score_chunk<Elements>(sums, packed + (column + i) * kRows, key, column + i);
        }
      }
      if (column < keys.width) {
        prefetcher.advance();
        for (; column < whole; column += kLanes) {
          score_chunk<Elements>(sums, packed + column * kRows, key, column);
        }
        if (whole < keys.width) {
          const int last = last_chunk_column(keys.width);
          score_chunk<Elements>(sums, packed + whole * kRows, key, last,
                                lane_indices() + last >= static_cast<int>(whole));
        }
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep * kRows; i += kLanes) {
        const Vec products = sum_each(sums + i);
        store(scores + i, add ? load(scores + i) + products : products);
      }
    }
  }

  // One pass over the keys, for the kChunks chunks that start at `column`.
  template <class Elements, int kChunks>
  SPLITCORE_INLINE static void accumulate_chunks(const float* weights, const auto& values,
                                                 int64_t column, Prefetcher& prefetcher,
                                                 const PanelSoftmax& state, float* accumulator) {
    const int64_t column_bytes = bytes_before<Elements>(column);
    Vec tile[kChunks][kRows] = {};
    const auto add_key = [&](int64_t key) __attribute__((always_inline)) {
      const std::byte* const value = values.at(key, column_bytes);
      Vec chunks[kChunks];
      SPLITCORE_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        chunks[i] = Elements::read(value + bytes_before<Elements>(i * kLanes));
      }
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec weight = splat(weights[key * kRows + row]);
        SPLITCORE_UNROLL
        for (int i = 0; i < kChunks; ++i) add_product(tile[i][row], weight, chunks[i]);
      }
    };
    int64_t key = 0;
    for (; key + kPrefetchKeys <= values.count; key += kPrefetchKeys) {
      prefetcher.advance();
      SPLITCORE_UNROLL
      for (int i = 0; i < kPrefetchKeys; ++i) add_key(key + i);
    }
    for (; key < values.count; ++key) add_key(key);

    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec rescale = splat(state.rescale[row]);
      SPLITCORE_UNROLL
      for (int i = 0; i < kChunks; ++i) {
        float* const total = accumulator + i * kChunkFloats + row * kLanes;
        store(total, multiply_add(load(total), rescale, tile[i][row]));
      }
    }
  }

  // The passes from `column` on, each as wide as what is left allows.
  template <class Elements, int kChunks>
  SPLITCORE_INLINE static void accumulate_from(int column, const float* weights, const auto& values,
                                               Prefetcher& prefetcher, const PanelSoftmax& state,
                                               float* accumulator) {
    const int end = kChunks == 1 ? values.width : values.width - kChunks * kLanes + 1;
    for (; column < end; column += kChunks * kLanes) {
      accumulate_chunks<Elements, kChunks>(weights, values,
                                           smaller(column, last_chunk_column(values.width)),
                                           prefetcher, state, accumulator + column * kRows);
    }
    if constexpr (kChunks > 1) {
      accumulate_from<Elements, kChunks / 2>(column, weights, values, prefetcher, state,
                                             accumulator);
    }
  }

  template <class Elements>
  static void accumulate(const float* weights, const RowList& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    const int whole = values.width / kLanes;
    const int passes = whole / kPassChunks + __builtin_popcount(whole % kPassChunks) +
                       vectors_for(values.width % kLanes);
    Prefetcher prefetcher(ahead, passes * (values.count / kPrefetchKeys));
    with_row_form<1>(
        values, [&](const auto rows) __attribute__((always_inline)) {
          accumulate_from<Elements, kPassChunks>(0, weights, rows, prefetcher, state, accumulator);
        });
  }

  static void unpack_accumulator(const float* accumulator, int width, float* staged,
                                 int pitch) noexcept {
    for (int column = 0; column < width; column += kLanes, accumulator += kChunkFloats) {
      const int first = smaller(column, last_chunk_column(width));
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        store(staged + row * pitch + first, load(accumulator + row * kLanes));
      }
    }
  }
};

}  // namespace
}  // namespace splitcore
