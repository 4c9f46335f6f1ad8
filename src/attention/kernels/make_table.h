// Fills a table of attention kernels for the instruction set of the file that includes this one.
#pragma once

#include "attention/kernels/backward/float_products.h"
#include "attention/kernels/backward/score_gradients.h"
#include "attention/kernels/decode/float_products.h"
#include "attention/kernels/dropout.h"
#include "attention/kernels/masking.h"
#include "attention/kernels/prefill_panel.h"
#include "attention/kernels/score_terms.h"
#include "attention/kernels/softmax.h"
#include "attention/kernels/weighted_sums.h"
#include "rows/kernels/encodings.h"

namespace splitcore {
namespace {

// Fills the entries that prefill and decode panels set in the same way.
template <int kRows>
constexpr PanelKernels common_kernels() {
  PanelKernels kernels{};
  kernels.rows = kRows;
  kernels.subtract_distances = subtract_distances<kRows>;
  kernels.hide_outside = hide_outside<kRows>;
  kernels.add_bias = add_bias<kRows>;
  kernels.softmax = softmax_strip<kRows, ExactWeights>;
  kernels.rounding_softmax = softmax_strip<kRows, RoundedWeights>;
  kernels.drop_weights = drop_weights<kRows>;
  return kernels;
}

template <int kVectors>
constexpr PanelKernels prefill_kernels() {
  PanelKernels kernels = common_kernels<kVectors * kLanes>();
  kernels.unpack_accumulator = PrefillPanel<kVectors>::unpack_accumulator;
  return kernels;
}

template <int kVectors>
constexpr PrefillProducts prefill_products() {
  using Panel = PrefillPanel<kVectors>;
  return {Panel::pack_queries, Panel::score, Panel::accumulate};
}

template <int kRows>
constexpr PanelKernels decode_kernels() {
  PanelKernels kernels = common_kernels<kRows>();
  kernels.scale_keys = scale_keys<kRows>;
  kernels.scale_columns = scale_columns<kRows>;
  kernels.add_scaled_columns = add_scaled_columns<kRows>;
  kernels.unpack_accumulator = unpack_decode_accumulator<kRows>;
  return kernels;
}

constexpr DecodeTable kFloatDecode = make_float_decode();
constexpr BackwardKernels kBackward{
    .differentiate_softmax = {differentiate_softmax<kLanes>, differentiate_softmax<2 * kLanes>,
                              differentiate_softmax<3 * kLanes>},
    .add_weighted_products = add_weighted_products,
    .differentiate_soft_cap = differentiate_soft_cap,
    .dot = dot,
    .floats = make_float_backward(),
};

constexpr AttentionKernels make_attention_kernels() {
  AttentionKernels kernels{
      .lanes = kLanes,
      .decode = {decode_kernels<1>(), decode_kernels<2>(), decode_kernels<4>()},
      .prefill = {prefill_kernels<1>(), prefill_kernels<2>(), prefill_kernels<3>()},
      .float_decode = &kFloatDecode,
      .integer_decode = nullptr,
      .bfloat16_decode = nullptr,
      .tabled_decode = nullptr,
      .float_prefill = {prefill_products<1>(), prefill_products<2>(), prefill_products<3>()},
      .int8 = nullptr,
      .bfloat16 = nullptr,
      .classify_mask = {},
      .vectors = {blend, add_to_doubles, round_doubles, all_finite, soft_cap},
      .backward = &kBackward,
  };
  for_each_mask_encoding([&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.classify_mask[encoding] = classify_mask<Elements>;
  });
  return kernels;
}

}  // namespace
}  // namespace splitcore
