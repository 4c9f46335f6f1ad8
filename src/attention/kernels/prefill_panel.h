// The float32 prefill kernels. A panel's rows lie in the vector lanes, and single elements of K and
// V are broadcast. So neither K nor V is transposed, and the softmax never reduces across lanes.
#pragma once

#include "attention/kernels/key_addresses.h"
#include "attention/kernels/prefetcher.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// The kernels for a panel of kVectors * kLanes rows. The packed queries and the accumulator are
// both float32 [column][kRows], with the columns rounded up to a multiple of kLanes.
template <int kVectors>
struct PrefillPanel {
  static constexpr int kRows = kVectors * kLanes;
  // A register tile is all the rows by this many keys in `score`, or columns of V in `accumulate`.
  // Two FMA units with a latency of 4 cycles need at least 8 independent sums to stay busy.
  static constexpr int kGroupKeys = kVectors == 1 || kRegisters == 32 ? 8 : 4;
  static constexpr int kGroupColumns = smaller(kGroupKeys, kLanes);

  // Adds element(i) * of_rows to sums[i], for each i. `of_rows` has one float for each row.
  template <int kCount, class Element>
  SPLITCORE_INLINE static void add_outer_product(Vec (&sums)[kCount][kVectors],
                                                 const float* of_rows, const Element& element) {
    Vec rows[kVectors];
    SPLITCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) rows[v] = load(of_rows + v * kLanes);
    SPLITCORE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Vec factor = splat(element(i));
      SPLITCORE_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[i][v] = multiply_add(factor, rows[v], sums[i][v]);
    }
  }

  // Transposes `staged`, [kRows][pitch], into `packed`, and multiplies it by `scale`. The staged
  // rows must be padded to a whole vector.
  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int row = 0; row < kRows; row += kLanes) {
      for (int column = 0; column < width; column += kLanes) {
        Vec square[kLanes];
        load_transposed(staged + row * pitch + column, pitch, square);
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          store(packed + (column + i) * kRows + row, square[i] * scale);
        }
      }
    }
  }

  // Does the work of `score` for one run of columns. Each score is a single chain of additions.
  SPLITCORE_INLINE static void score_run(const float* packed, const RowList& keys,
                                         const Lookahead& ahead, bool add, float* scores,
                                         float* maxima) {
    RowMaxima<kVectors> greatest;
    TileLoop<kVectors> loop(ahead, (keys.count + kGroupKeys - 1) / kGroupKeys, keys.width);
    for (int first = 0; first < keys.count; first += kGroupKeys, scores += kGroupKeys * kRows) {
      const std::byte* key[kGroupKeys];
      find_rows(keys, first, key);
      Vec sums[kGroupKeys][kVectors] = {};
      loop.run([&](int64_t column) __attribute__((always_inline)) {
        add_outer_product(sums, packed + column * kRows,
                          [&](int i) { return reinterpret_cast<const float*>(key[i])[column]; });
      });
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupKeys; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* const at = scores + i * kRows + v * kLanes;
          const Vec score = __builtin_expect(add, false) ? load(at) + sums[i][v] : sums[i][v];
          store(at, score);
          greatest.note(v, score);
        }
      }
    }
    greatest.store_unless_null(maxima);
  }

  // Sets `scores`, [key][kRows], to queries . keys, or with `add`, adds that to them. The keys must
  // be dense float32 rows, and need no padding. It writes scores for whole groups of keys.
  //
  // The columns are summed in runs, because one chain of additions over a wide row would lose more
  // precision than plain attention does.
  [[gnu::noinline]] static void score(const float* packed, const RowList& keys,
                                      const Lookahead& ahead, bool add, float* scores,
                                      float* maxima) noexcept {
    constexpr int kRunColumns = 128;
    for (int first = 0; first < keys.width; first += kRunColumns) {
      RowList run = keys.shifted(first * int64_t{sizeof(float)});
      run.width = smaller(keys.width - first, kRunColumns);
      score_run(packed + first * kRows, run, first == 0 ? ahead : Lookahead{}, add || first > 0,
                scores, maxima);
    }
  }

  // Computes accumulator = accumulator * state.rescale + weights . values, where `weights` is
  // [key][kRows]. The values must be evenly spaced float32 rows, padded to a whole vector.
  [[gnu::noinline]] static void accumulate(const float* weights, const RowList& values,
                                           const Lookahead& ahead, const PanelSoftmax& state,
                                           float* accumulator) noexcept {
    TileLoop<kVectors> loop(ahead, (values.width + kGroupColumns - 1) / kGroupColumns,
                            values.count);
    for (int64_t column = 0; column < values.width;
         column += kGroupColumns, accumulator += kGroupColumns * kRows) {
      const std::byte* const first = values.base + column * int64_t{sizeof(float)};
      Vec sums[kGroupColumns][kVectors] = {};
      loop.run([&](int64_t key) __attribute__((always_inline)) {
        const auto* value = reinterpret_cast<const float*>(first + key * values.stride_bytes);
        add_outer_product(sums, weights + key * kRows, [&](int i) { return value[i]; });
      });
      SPLITCORE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec rescale = load(state.rescale + v * kLanes);
        SPLITCORE_UNROLL
        for (int i = 0; i < kGroupColumns; ++i) {
          float* const at = accumulator + i * kRows + v * kLanes;
          store(at, multiply_add(load(at), rescale, sums[i][v]));
        }
      }
    }
  }

  // Transposes the accumulator into `staged`, [kRows][pitch], and writes whole vectors of each row.
  static void unpack_accumulator(const float* accumulator, int width, float* staged,
                                 int pitch) noexcept {
    for (int row = 0; row < kRows; row += kLanes) {
      for (int column = 0; column < width; column += kLanes) {
        Vec square[kLanes];
        load_transposed(accumulator + column * kRows + row, kRows, square);
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) store(staged + (row + i) * pitch + column, square[i]);
      }
    }
  }
};

}  // namespace
}  // namespace splitcore
