// The decode products on bfloat16 dot-product instructions. They are exact, provided that the
// queries, K, V and the weights all hold bfloat16 values.
#pragma once

#include "attention/kernels/decode/pair_loops.h"

namespace splitcore {
namespace {

// The top halves of two vectors of floats, which are their values as bfloat16.
SPLITCORE_INLINE TwoBits16Vec top_halves(Vec first, Vec second) {
  return shuffle(__builtin_bit_cast(TwoBits16Vec, first), __builtin_bit_cast(TwoBits16Vec, second),
                 [](int at) { return 2 * at + 1; });
}

// The two `Words` types: see pair_loops.h.
struct BFloat16Words {
  using Order = InOrder;
  static constexpr int kBits = 16;
  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* from) {
    return load_as<TwoBits16Vec>(from);
  }
};

// Reads bfloat16 rows that were staged as float32, so that a repair pass gives the same bits as the
// pass that reads them in place.
struct StagedBFloat16Words {
  using Order = InOrder;
  static constexpr int kBits = 32;
  SPLITCORE_INLINE static TwoBits16Vec read(const std::byte* from) {
    return top_halves(load_as<Vec>(from), load_as<Vec>(from + sizeof(Vec)));
  }
};

template <int kRows, class Words, auto kAddBFloat16Dots>
struct BFloat16Products {
  using Loops = PairLoops<kRows, Vec, kAddBFloat16Dots, Words>;

  // The scale multiplies the scores, because a scaled query would not fit in bfloat16.
  static void pack_queries(const float* staged, int pitch, int width, float scale,
                           float* packed) noexcept {
    for (int row = 0; row < kRows; ++row) {
      Loops::pack_query(staged + row * pitch, width, row, scale, top_halves, packed);
    }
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
             []<int kRows> { return BFloat16Products<kRows, BFloat16Words, kAddBFloat16Dots>{}; });
  fill_sizes(table.plain[kFloat32Row], []<int kRows> {
    return BFloat16Products<kRows, StagedBFloat16Words, kAddBFloat16Dots>{};
  });
  return table;
}

}  // namespace
}  // namespace splitcore
