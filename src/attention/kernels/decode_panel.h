// The decode kernels, for panels of a few rows. The columns lie in the vector lanes. K and V are
// read where they are stored, and converted to float32 in registers.
#pragma once

#include "attention/kernels/key_addresses.h"
#include "attention/kernels/prefetcher.h"
#include "rows/kernels/elements.h"

namespace splitcore {
namespace {

// The kernels for a panel of kRows rows. `Elements` is the type that reads K's or V's encoding: see
// rows/kernels/elements.h.
//
// The packed queries and the accumulator are both float32 [vector of columns][kRows][kLanes]. If
// the width is not a multiple of kLanes, the last vector is moved back to end with the row, so that
// nothing past the row is read. It then repeats some columns of the vector before it.
//
// Rows of K and V must be dense. A row that is narrower than a vector must be padded with zeros.
template <int kRows>
struct DecodePanel {
  // The keys that `score` takes together. Their scores fill whole vectors, and give the 8 or more
  // independent sums that two FMA units with a latency of 4 cycles need to stay busy.
  static constexpr int kGroupKeys = larger(8, kLanes) / kRows;
  // The most vectors of columns that `accumulate` sums in one sweep over the keys.
  static constexpr int kSweepVectors = smaller(kRegisters / 2 / kRows, 8);
  // The floats from one vector of a row to its next, in the packed queries and the accumulator.
  static constexpr int kVectorPitch = kRows * kLanes;
  // `score` unrolls kUnrolledColumns columns, and `accumulate` unrolls kUnrolledKeys keys. Each
  // prefetches once for each iteration of its unrolled loop.
  static constexpr int kUnrolledColumns = smaller(8 * kLanes, 64);
  static constexpr int kUnrolledKeys = 8;

  SPLITCORE_INLINE static int last_vector_column(int width) { return larger(width - kLanes, 0); }

  // Multiplies `staged`, [kRows][pitch], by `scale` and stores it in `packed`. The columns that the
  // last vector repeats are set to zero, so that they count only once.
  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int column = 0; column < width; column += kLanes, packed += kVectorPitch) {
      const int first = smaller(column, last_vector_column(width));
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        store(packed + row * kLanes, lane_indices() + first >= column
                                         ? load(staged + row * pitch + first) * scale
                                         : Vec{});
      }
    }
  }

  // Adds the products of one vector of columns to `sums`, [key][row], lane by lane. The keys' lanes
  // outside `is_new` are zeroed, since an infinity there times a query's zero would give NaN.
  template <class Elements>
  SPLITCORE_INLINE static void score_vector(Vec (&sums)[kGroupKeys * kRows], const float* queries,
                                            const std::byte* const (&key)[kGroupKeys],
                                            int64_t column, IntVec is_new = ~IntVec{}) {
    Vec keys[kGroupKeys];
    SPLITCORE_UNROLL
    for (int i = 0; i < kGroupKeys; ++i)
      keys[i] = is_new ? Elements::read(key[i] + bytes_before<Elements>(column)) : Vec{};
    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec query = load(queries + row * kLanes);
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupKeys; ++i) {
        add_product(sums[i * kRows + row], query, keys[i]);
      }
    }
  }

  // Sets `scores`, [key][kRows], to queries . keys, or with `add`, adds that to them. It writes
  // scores for whole groups of keys.
  template <class Elements>
  static void score(const float* packed, const RowList& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    const int64_t whole = keys.width / kLanes * kLanes;
    const int64_t unrolled_end = keys.width / kUnrolledColumns * kUnrolledColumns;
    const int prefetches_per_group = (keys.width + kUnrolledColumns - 1) / kUnrolledColumns;
    Prefetcher prefetcher(ahead, (keys.count + kGroupKeys - 1) / kGroupKeys * prefetches_per_group);
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      const std::byte* key[kGroupKeys];
      find_rows(keys, first, key);
      Vec sums[kGroupKeys * kRows] = {};
      int64_t column = 0;
      for (; column < unrolled_end; column += kUnrolledColumns) {
        prefetcher.advance();
        SPLITCORE_UNROLL
        for (int i = 0; i < kUnrolledColumns; i += kLanes) {
          score_vector<Elements>(sums, packed + (column + i) * kRows, key, column + i);
        }
      }
      if (column < keys.width) {
        prefetcher.advance();
        for (; column < whole; column += kLanes) {
          score_vector<Elements>(sums, packed + column * kRows, key, column);
        }
        if (whole < keys.width) {
          const int last = last_vector_column(keys.width);
          score_vector<Elements>(sums, packed + whole * kRows, key, last,
                                 lane_indices() + last >= static_cast<int>(whole));
        }
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupKeys * kRows; i += kLanes) {
        const Vec products = sum_each(sums + i);
        store(scores + i, add ? load(scores + i) + products : products);
      }
    }
  }

  // Makes one sweep over the keys, for the kVectors vectors of V that start at `column`.
  // `accumulator` points at the first of those vectors.
  template <class Elements, int kVectors>
  SPLITCORE_INLINE static void accumulate_columns(const float* weights, const auto& values,
                                                  int64_t column, Prefetcher& prefetcher,
                                                  const PanelSoftmax& state, float* accumulator) {
    const int64_t column_bytes = bytes_before<Elements>(column);
    Vec sums[kVectors][kRows] = {};
    const auto add_key = [&](int64_t key) __attribute__((always_inline)) {
      const std::byte* const value = values.at(key, column_bytes);
      Vec vectors[kVectors];
      SPLITCORE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        vectors[i] = Elements::read(value + bytes_before<Elements>(i * kLanes));
      }
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec weight = splat(weights[key * kRows + row]);
        SPLITCORE_UNROLL
        for (int i = 0; i < kVectors; ++i) add_product(sums[i][row], weight, vectors[i]);
      }
    };
    int64_t key = 0;
    for (; key + kUnrolledKeys <= values.count; key += kUnrolledKeys) {
      prefetcher.advance();
      SPLITCORE_UNROLL
      for (int i = 0; i < kUnrolledKeys; ++i) add_key(key + i);
    }
    for (; key < values.count; ++key) add_key(key);

    SPLITCORE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec rescale = splat(state.rescale[row]);
      SPLITCORE_UNROLL
      for (int i = 0; i < kVectors; ++i) {
        float* const at = accumulator + i * kVectorPitch + row * kLanes;
        store(at, multiply_add(load(at), rescale, sums[i][row]));
      }
    }
  }

  // Accumulates the columns from `column` on: with sweeps of kVectors vectors while they fit, then
  // with half as many, and so on. The sweeps of one vector include the last, moved-back vector.
  template <class Elements, int kVectors>
  SPLITCORE_INLINE static void accumulate_from(int column, const float* weights, const auto& values,
                                               Prefetcher& prefetcher, const PanelSoftmax& state,
                                               float* accumulator) {
    const int end = kVectors == 1 ? values.width : values.width - kVectors * kLanes + 1;
    for (; column < end; column += kVectors * kLanes) {
      accumulate_columns<Elements, kVectors>(weights, values,
                                             smaller(column, last_vector_column(values.width)),
                                             prefetcher, state, accumulator + column * kRows);
    }
    if constexpr (kVectors > 1) {
      accumulate_from<Elements, kVectors / 2>(column, weights, values, prefetcher, state,
                                              accumulator);
    }
  }

  // Computes accumulator = accumulator * state.rescale + weights . values, where `weights` is
  // [key][kRows].
  template <class Elements>
  static void accumulate(const float* weights, const RowList& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    const int whole = values.width / kLanes;
    const int sweeps = whole / kSweepVectors + __builtin_popcount(whole % kSweepVectors) +
                       vectors_for(values.width % kLanes);
    Prefetcher prefetcher(ahead, sweeps * (values.count / kUnrolledKeys));
    with_row_form<1>(
        values, [&](const auto rows) __attribute__((always_inline)) {
          accumulate_from<Elements, kSweepVectors>(0, weights, rows, prefetcher, state,
                                                   accumulator);
        });
  }

  // Copies the accumulator to `staged`, [kRows][pitch]. `pitch` must be at least kLanes.
  static void unpack_accumulator(const float* accumulator, int width, float* staged,
                                 int pitch) noexcept {
    for (int column = 0; column < width; column += kLanes, accumulator += kVectorPitch) {
      const int first = smaller(column, last_vector_column(width));
      SPLITCORE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        store(staged + row * pitch + first, load(accumulator + row * kLanes));
      }
    }
  }
};

}  // namespace
}  // namespace splitcore
