// Fills a table of attention kernels for the instruction set of the file that includes this one.
#pragma once

#include "attention/kernels/decode_panel.h"
#include "attention/kernels/masking.h"
#include "attention/kernels/prefill_panel.h"
#include "attention/kernels/score_terms.h"
#include "attention/kernels/softmax.h"
#include "attention/kernels/weighted_sums.h"
#include "rows/kernels/encodings.h"

namespace splitcore {
namespace {

// Fills the entries that prefill and decode panels set in the same way.
template <class Panel, int kRows>
constexpr PanelKernels common_kernels() {
  PanelKernels kernels{};
  kernels.rows = kRows;
  kernels.pack_queries = Panel::pack_queries;
  kernels.subtract_distances = subtract_distances<kRows>;
  kernels.hide_outside = hide_outside<kRows>;
  kernels.add_bias = add_bias<kRows>;
  kernels.softmax = softmax_strip<kRows>;
  kernels.unpack_accumulator = Panel::unpack_accumulator;
  return kernels;
}

template <int kVectors>
constexpr PanelKernels prefill_kernels() {
  using Panel = PrefillPanel<kVectors>;
  PanelKernels kernels = common_kernels<Panel, Panel::kRows>();
  kernels.score[kFloat32Row] = Panel::score;
  kernels.accumulate[kFloat32Row] = Panel::accumulate;
  return kernels;
}

template <int kRows>
constexpr PanelKernels decode_kernels() {
  using Panel = DecodePanel<kRows>;
  PanelKernels kernels = common_kernels<Panel, kRows>();
  kernels.scale_keys = scale_keys<kRows>;
  const auto add = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.score[encoding] = Panel::template score<Elements>;
    kernels.accumulate[encoding] = Panel::template accumulate<Elements>;
  };
  for_each_float(add);
  for_each_per_token_code(add);
  return kernels;
}

constexpr AttentionKernels make_attention_kernels() {
  AttentionKernels kernels{
      .lanes = kLanes,
      .decode = {decode_kernels<1>(), decode_kernels<2>(), decode_kernels<4>()},
      .prefill = {prefill_kernels<1>(), prefill_kernels<2>(), prefill_kernels<3>()},
      .int8 = nullptr,
      .bfloat16 = nullptr,
      .classify_mask = {},
      .vectors = {blend, add_to_doubles, round_doubles, all_finite, soft_cap},
  };
  for_each_mask_encoding([&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.classify_mask[encoding] = classify_mask<Elements>;
  });
  return kernels;
}

}  // namespace
}  // namespace splitcore
