// Prefill: panels with their rows in the vector lanes. Elements of K and V are broadcast, so
// neither is transposed, and softmax needs no horizontal step.
#pragma once

#include "attention/kernels/key_addresses.h"
#include "attention/kernels/prefetcher.h"

namespace splitcore {
namespace {

// Packed queries and totals are both [width][kRows].
template <int kVectors>
struct PrefillPanel {
  static constexpr int kRows = kVectors * kLanes;
  // Keys, or columns of V, in a register tile. Two FMA pipes of latency 4 need 8 accumulators.
  static constexpr int kKeyStep = kVectors == 1 || kRegisters == 32 ? 8 : 4;
  static constexpr int kColumnStep = smaller(kKeyStep, kLanes);

  // tile += element(0 .. kStep) x one column of the panel
  template <int kStep, class Element>
  SPLITCORE_INLINE static void add_outer_product(Vec (&tile)[kStep][kVectors], const float* column,
                                                 const Element& element) {
    Vec rows[kVectors];
    SPLITCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) rows[v] = load(column + v * kLanes);
    SPLITCORE_UNROLL
    for (int i = 0; i < kStep; ++i) {
      const Vec factor = splat(element(i));
      SPLITCORE_UNROLL
      for (int v = 0; v < kVectors; ++v) tile[i][v] = multiply_add(factor, rows[v], tile[i][v]);
    }
  }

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

  SPLITCORE_INLINE static void score_run(const float* packed, const RowList& keys,
                                         const Lookahead& ahead, bool add, float* scores) {
    constexpr int kStep = kKeyStep;
    Prefetcher prefetcher(ahead, (keys.count + kStep - 1) / kStep);
    for (int first = 0; first < keys.count; first += kStep, scores += kStep * kRows) {
      prefetcher.advance();
      const std::byte* key[kStep];
      find_rows(keys, first, key);
      Vec tile[kStep][kVectors] = {};
#pragma GCC unroll 4
      for (int64_t column = 0; column < keys.width; ++column) {
        add_outer_product(tile, packed + column * kRows,
                          [&](int i) { return reinterpret_cast<const float*>(key[i])[column]; });
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kStep; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          float* const at = scores + i * kRows + v * kLanes;
          store(at, __builtin_expect(add, false) ? load(at) + tile[i][v] : tile[i][v]);
        }
      }
    }
  }

  // One chain of additions over a wide row would lose more precision than plain attention does.
  static void score(const float* packed, const RowList& keys, const Lookahead& ahead, bool add,
                    float* scores) noexcept {
    constexpr int kRunColumns = 128;
    for (int first = 0; first < keys.width; first += kRunColumns) {
      RowList run = keys.shifted(first * int64_t{sizeof(float)});
      run.width = smaller(keys.width - first, kRunColumns);
      score_run(packed + first * kRows, run, first == 0 ? ahead : Lookahead{}, add || first > 0,
                scores);
    }
  }

  // Rows of `values` are padded to whole vectors.
  static void accumulate(const float* weights, const RowList& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    constexpr int kStep = kColumnStep;
    Prefetcher prefetcher(ahead, (values.width + kStep - 1) / kStep);
    for (int64_t column = 0; column < values.width; column += kStep, accumulator += kStep * kRows) {
      prefetcher.advance();
      const std::byte* const first = values.base + column * int64_t{sizeof(float)};
      Vec tile[kStep][kVectors] = {};
#pragma GCC unroll 4
      for (int64_t key = 0; key < values.count; ++key) {
        const auto* value = reinterpret_cast<const float*>(first + key * values.stride_bytes);
        add_outer_product(tile, weights + key * kRows, [&](int i) { return value[i]; });
      }
      SPLITCORE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Vec rescale = load(state.rescale + v * kLanes);
        SPLITCORE_UNROLL
        for (int i = 0; i < kStep; ++i) {
          float* const total = accumulator + i * kRows + v * kLanes;
          store(total, multiply_add(load(total), rescale, tile[i][v]));
        }
      }
    }
  }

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
