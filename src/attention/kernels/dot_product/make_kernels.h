// Fills DotKernels from two of the products that product.h describes: one for queries . keys, and
// one for weights . values.
#pragma once

#include "attention/kernels/backward/key_products.h"
#include "attention/kernels/dot_product/accumulate.h"
#include "attention/kernels/dot_product/scores.h"
#include "rows/kernels/encodings.h"

namespace splitcore {
namespace {

template <class ScoreProduct, class AccumulateProduct = ScoreProduct>
constexpr DotKernels make_dot_kernels() {
  using Scores = DotScores<ScoreProduct>;
  using Accumulate = DotAccumulate<AccumulateProduct>;
  constexpr bool kIsBFloat16 = !Accumulate::ValueFormat::kHasUnit;
  const auto panel = []<int kVectors> {
    return DotKernels::Panel{Scores::template pack_queries<kVectors * kLanes>,
                             Scores::template score<kVectors>,
                             Accumulate::template accumulate<kVectors>,
                             Accumulate::template weigh_and_accumulate<kVectors>};
  };
  DotKernels kernels{.key_multiple = Accumulate::kKeyMultiple,
                     .reads_stored_keys = kIsBFloat16 && ScoreProduct::kTakesAnyRows,
                     .stored_width_multiple = kIsBFloat16 ? 1 : kLanes,
                     .pack_keys = {},
                     .pack_values = {},
                     .prefill = {panel.template operator()<1>(), panel.template operator()<2>(),
                                 panel.template operator()<3>()},
                     .enter = ScoreProduct::enter,
                     .leave = ScoreProduct::leave,
                     .backward = nullptr};
  const auto add_packers = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.pack_keys[encoding] = Scores::template pack_keys<Elements>;
    kernels.pack_values[encoding] = Accumulate::template pack_values<Elements>;
  };
  if constexpr (kIsBFloat16) {
    add_packers(kFloat32Row, Float32Elements{});
    kernels.pack_keys[kBFloat16Row] = Scores::copy_keys;
    if (!Accumulate::kTransposes) kernels.pack_values[kBFloat16Row] = Accumulate::interleave_values;
  } else {
    for_each_float(add_packers);
  }
  return kernels;
}

// The kernels for Compute::kInt8 on x86 without VNNI, from the add_*_dots functions of simd/x86.h.
// The scores multiply queries in signed bytes by keys in unsigned bytes. The byte products saturate
// there, and are hardly faster than 16-bit ones, so weights and values are 16-bit integers.
template <auto kAddSaturatingByteDots, auto kAddInt16Dots>
constexpr DotKernels make_saturating_int8() {
  // The magnitudes of a pair of query codes add up to at most 128 after rounding. A key's code is
  // at most 255, and 128 * 255 fits in 16 bits.
  using Queries = IntegerFormat<8, 127, 0, true>;
  // The range of the values is limited so that a whole strip's products add up within 32 bits.
  using Weights = IntegerFormat<16, INT16_MAX>;
  using Values = IntegerFormat<16, INT32_MAX / INT16_MAX / kMaxStripKeys>;
  return make_dot_kernels<VectorProduct<OffsetBytes, Queries, IntVec, kAddSaturatingByteDots>,
                          VectorProduct<Values, Weights, IntVec, kAddInt16Dots>>();
}

template <auto kAddDots>
SPLITCORE_INLINE void add_swapped_dots(IntVec& sums, BitsVec a, BitsVec b) {
  kAddDots(sums, b, a);
}

// The same with VNNI, where both products take one operand in signed bytes and one in unsigned.
template <auto kAddMixedByteDots>
constexpr DotKernels make_mixed_int8() {
  return make_dot_kernels<
      VectorProduct<OffsetBytes, SignedBytes, IntVec, kAddMixedByteDots>,
      VectorProduct<SignedBytes, ByteWeights, IntVec, add_swapped_dots<kAddMixedByteDots>>>();
}

template <class Product>
constexpr BackwardProducts kBackwardOn =
    make_backward_products<Product>(make_dot_kernels<Product>());

// The kernels of both passes on a product of bfloat16 values.
template <class Product>
constexpr DotKernels make_bfloat16_on() {
  DotKernels kernels = make_dot_kernels<Product>();
  kernels.backward = &kBackwardOn<Product>;
  return kernels;
}

template <auto kAddDots>
constexpr DotKernels make_bfloat16() {
  return make_bfloat16_on<VectorProduct<BFloat16Format, BFloat16Format, Vec, kAddDots>>();
}

}  // namespace
}  // namespace splitcore
