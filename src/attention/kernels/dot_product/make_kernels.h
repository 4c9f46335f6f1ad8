// Fills DotKernels from two of the products that product.h describes: one for queries . keys, and
// one for weights . values.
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

// The kernels for Compute::kInt8 on x86, from the add_*_dots functions of simd/x86.h. The scores
// multiply queries in signed bytes by keys in unsigned bytes. Weights and values are 16-bit
// integers. kSaturates says that kAddByteDots saturates each pair of products at 16 bits.
template <auto kAddByteDots, bool kSaturates, auto kAddInt16Dots>
constexpr DotKernels make_mixed_int8() {
  // With kSaturates, the magnitudes of a pair of query codes add up to at most 128 after rounding.
  // A key's code is at most 255, and 128 * 255 fits in 16 bits.
  using Queries = IntegerFormat<8, 127, 0, kSaturates>;
  // The range of the values is limited so that a whole strip's products add up within 32 bits.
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
