// The backward pass's products in float32. They take the form of the dot-product kernels, so that
// one driver serves both.
#pragma once

#include "attention/kernels/backward/key_products.h"
#include "attention/kernels/prefill_panel.h"

namespace splitcore {
namespace {

// The product of dot_product/product.h for a tile of float32, with one float in each word.
struct FloatTileProduct {
  struct PanelFormat {
    static constexpr int kBits = 32;
  };
  static constexpr int kDepthMultiple = 1;
  static constexpr int kGroupKeys = kRegisters == 32 ? 12 : 6;  // In a register tile.

  static void enter() noexcept {}
  static void leave() noexcept {}

  template <int kVectors, class Finish>
  SPLITCORE_INLINE static void multiply(WordRows tile, const uint32_t* panel,
                                        const Lookahead& /*ahead*/, const Finish& finish) {
    constexpr int kPitch = kTilePitchBytes / sizeof(float);
    for (int64_t first = 0; first < tile.count; first += kGroupKeys) {
      const float* const of_keys = reinterpret_cast<const float*>(tile.base) + first * kPitch;
      Vec sums[kGroupKeys][kVectors] = {};
#pragma GCC unroll 4
      for (int64_t row = 0; row < tile.width; ++row) {
        PrefillPanel<kVectors>::add_outer_product(
            sums, reinterpret_cast<const float*>(panel) + row * kVectors * kLanes,
            [&](int i) { return of_keys[i * kPitch + row]; });
      }
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroupKeys; ++i) {
        SPLITCORE_UNROLL
        for (int v = 0; v < kVectors; ++v) finish(first + i, v, sums[i][v]);
      }
    }
  }
};

// The float32 prefill kernels on a `PackedStrip`, which here is a copy of the staged rows.
struct FloatStrips {
  // The same pitch as `Tiling::pitch`.
  SPLITCORE_INLINE static int64_t pitch_bytes(int width) {
    return (rounded_up(width, kMaxLanes) | kMaxLanes) * int64_t{sizeof(float)};
  }

  SPLITCORE_INLINE static RowList rows_of(const PackedStrip& strip, int first, int count) {
    const RowList all{reinterpret_cast<const std::byte*>(strip.words), strip.keys, strip.width,
                      pitch_bytes(strip.width)};
    return all.slice(first, count);
  }

  static void pack(const RowList& staged, const PackedStrip& strip) noexcept {
    __builtin_memcpy(strip.words, staged.base, staged.count * pitch_bytes(strip.width));
  }

  template <int kVectors>
  static void score(const float* packed, const float* /*exact*/, const PackedStrip& keys, int first,
                    int count, const Lookahead& ahead, float* scores, float* maxima) noexcept {
    PrefillPanel<kVectors>::score(packed, rows_of(keys, first, count), ahead, /*add=*/false, scores,
                                  maxima);
  }

  template <int kVectors>
  static void accumulate(const float* weights, const PackedStrip& values, int first, int count,
                         const Lookahead& ahead, const PanelSoftmax& state,
                         float* accumulator) noexcept {
    PrefillPanel<kVectors>::accumulate(weights, rows_of(values, first, count), ahead, state,
                                       accumulator);
  }

  template <int kVectors>
  static constexpr DotKernels::Panel kPanel = {PrefillPanel<kVectors>::pack_queries,
                                               score<kVectors>, accumulate<kVectors>, nullptr};
};

constexpr BackwardProducts make_float_backward() {
  DotKernels forward{};
  forward.key_multiple = 1;
  forward.pack_keys[kFloat32Row] = forward.pack_values[kFloat32Row] = FloatStrips::pack;
  forward.prefill[0] = FloatStrips::kPanel<1>;
  forward.prefill[1] = FloatStrips::kPanel<2>;
  forward.prefill[2] = FloatStrips::kPanel<3>;
  return make_backward_products<FloatTileProduct>(forward, FloatTileProduct::kGroupKeys);
}

}  // namespace
}  // namespace splitcore
