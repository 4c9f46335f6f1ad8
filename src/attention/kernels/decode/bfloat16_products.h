// The decode products on bfloat16 dot-product instructions. They are exact, provided that the
// queries, K, V and the weights all hold bfloat16 values.
#pragma once

#include "attention/kernels/decode/pair_loops.h"
#include "attention/kernels/split_scale.h"

namespace splitcore {
namespace {

// The top halves of two vectors of floats, which are their values as bfloat16.
SPLITCORE_INLINE TwoBits16Vec top_halves(Vec first, Vec second) {
  return shuffle(__builtin_bit_cast(TwoBits16Vec, first), __builtin_bit_cast(TwoBits16Vec, second),
                 [](int at) { return 2 * at + 1; });
}

// The `Words` type: see pair_loops.h.
struct BFloat16Words {
  using Order = InOrder;
  static constexpr int kBits = 16;
  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* from) {
    return load_as<TwoBits16Vec>(from);
  }
};

template <int kRows, auto kAddBFloat16Dots>
struct BFloat16Products {
  using Loops = PairLoops<kRows, Vec, kAddBFloat16Dots, BFloat16Words>;

  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    const SplitScale factors(scale);
    const auto narrow = [&](Vec first, Vec second) {
      return top_halves(first * factors.of_queries, second * factors.of_queries);
    };
    for (int row = 0; row < kRows; ++row) {
      Loops::pack_query(staged + row * pitch, width, row, factors.of_scores, narrow, packed);
    }
    Loops::mix_queries(width, packed);
  }

  static constexpr auto score = Loops::score;

  static void accumulate(float* weights, const DecodeRows& values, const Lookahead& ahead,
                         const PanelSoftmax& state, float* accumulator) noexcept {
    const ValueRows rows(values);
    typename Loops::PairedWeights paired;
    paired.pad(weights, rows.count);
    paired.fill(weights, rows.count, top_halves);
    paired.unit = splat(1);
    paired.rescale = load(state.rescale);
    Prefetcher prefetcher(ahead, Loops::bytes_to_sweep(values.width, rows.count));
    Loops::sweep_from(paired, rows, 0, values.width, prefetcher, accumulator);
  }
};

template <auto kAddBFloat16Dots>
constexpr DecodeTable make_bfloat16_decode() {
  DecodeTable table{.least_width = kChunkColumns, .plain = {}, .block_scaled = {}};
  fill_sizes(table.plain[kBFloat16Row],
             []<int kRows> { return BFloat16Products<kRows, kAddBFloat16Dots>{}; });
  return table;
}

}  // namespace
}  // namespace splitcore
