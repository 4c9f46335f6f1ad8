// Fills DotKernels from a product for the scores and one for the totals.
#pragma once

#include "attention/kernels/dot_product/accumulate.h"
#include "attention/kernels/dot_product/scores.h"

namespace splitcore {
namespace {

template <class ScoreProduct, class AccumulateProduct = ScoreProduct>
constexpr DotKernels make_dot_kernels() {
  using Scores = DotScores<ScoreProduct>;
  using Accumulate = DotAccumulate<AccumulateProduct>;
  const auto panel = []<int kVectors> {
    return DotKernels::Panel{Scores::template pack_queries<kVectors * kLanes>,
                             Scores::template score<kVectors>,
                             Accumulate::template accumulate<kVectors>};
  };
  return {.key_multiple = Accumulate::kKeyMultiple,
          .pack_keys = Scores::pack_keys,
          .pack_values = Accumulate::pack_values,
          .prefill = {panel.template operator()<1>(), panel.template operator()<2>(),
                      panel.template operator()<3>()},
          .enter = ScoreProduct::enter,
          .leave = ScoreProduct::leave};
}

// The instruction set's header must offer the instructions that these take.

// x86: signed bytes by unsigned ones, which may saturate, and then 16-bit integers.
template <auto kAddByteDots, bool kSaturates, auto kAddInt16Dots>
constexpr DotKernels make_mixed_int8() {
  // Two rounded queries come to 128 at most, and 128 * 255 fits 16 bits.
  using Queries = IntegerFormat<8, 127, 0, kSaturates>;
  // A step's products cannot overflow.
  using Weights = IntegerFormat<16, INT16_MAX>;
  using Values = IntegerFormat<16, INT32_MAX / INT16_MAX / kMaxStripKeys>;
  return make_dot_kernels<VectorProduct<OffsetBytes, Queries, IntVec, kAddByteDots>,
                          VectorProduct<Values, Weights, IntVec, kAddInt16Dots>>();
}

template <auto kAddDots>
constexpr DotKernels make_bfloat16() {
  return make_dot_kernels<VectorProduct<BFloat16Format, BFloat16Format, Vec, kAddDots>>();
}

}  // namespace
}  // namespace splitcore
