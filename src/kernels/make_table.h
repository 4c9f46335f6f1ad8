// Fills a kernel table from the generic kernels, for the including file's instruction set.
#pragma once

#include "kernels/codes.h"
#include "kernels/dequantize.h"
#include "kernels/masking.h"
#include "kernels/narrow.h"
#include "kernels/probes.h"
#include "kernels/rows.h"
#include "kernels/score_steps.h"
#include "kernels/softmax.h"
#include "kernels/split.h"
#include "kernels/wide.h"

namespace splitcore {
namespace {

template <class Panel, int kRows>
constexpr PanelKernels shared_stages() {
  PanelKernels kernels{};
  kernels.rows = kRows;
  kernels.pack_queries = Panel::pack_queries;
  kernels.subtract_distances = subtract_distances<kRows>;
  kernels.hide_outside = hide_outside<kRows>;
  kernels.add_bias = add_bias<kRows>;
  kernels.softmax = softmax_tile<kRows>;
  kernels.unpack_totals = Panel::unpack_totals;
  return kernels;
}

template <int kVectors>
constexpr PanelKernels wide_kernels() {
  using Panel = WidePanel<kVectors>;
  PanelKernels kernels = shared_stages<Panel, Panel::kRows>();
  kernels.score[kFloat32Row] = Panel::score;
  kernels.accumulate[kFloat32Row] = Panel::accumulate;
  return kernels;
}

// Calls visit(encoding, Elements{}) for the encodings of q, k, v and the output.
template <class Visit>
constexpr void for_each_float(const Visit& visit) {
  visit(kFloat32Row, Float32Elements{});
  visit(kFloat16Row, Float16Elements{});
  visit(kBFloat16Row, BFloat16Elements{});
}

// The codes that decode reads in place, when each key has one scale.
template <class Visit>
constexpr void for_each_keyed_code(const Visit& visit) {
  visit(kInt8Row, Int8Elements{});
  visit(kFloat8E4M3Row, Float8E4M3Elements{});
  visit(kFloat8E5M2Row, Float8E5M2Elements{});
  visit(kInt4PairRow, PairedNibbleElements<Int4Codes>{});
}

template <int kRows>
constexpr PanelKernels narrow_kernels() {
  using Panel = NarrowPanel<kRows>;
  PanelKernels kernels = shared_stages<Panel, kRows>();
  kernels.scale_keys = scale_keys<kRows>;
  const auto add = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.score[encoding] = Panel::template score<Elements>;
    kernels.accumulate[encoding] = Panel::template accumulate<Elements>;
  };
  for_each_float(add);
  for_each_keyed_code(add);
  return kernels;
}

constexpr RowKernels row_kernels() {
  RowKernels kernels{};
  const auto add_mask = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.widen[encoding] = widen_rows<Elements>;
    kernels.classify[encoding] = classify_mask<Elements>;
  };
  for_each_float(add_mask);
  add_mask(kFloat64Row, Float64Elements{});
  add_mask(kBoolRow, BoolElements{});
  kernels.widen[kFloat8E8M0Row] = widen_rows<Float8E8M0Elements>;
  for_each_float([&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.narrow[encoding] = narrow_row<Elements>;
  });
  const auto add_code = [&]<class Elements>(Encoding encoding, Elements /*tag*/) {
    kernels.widen[encoding] = widen_rows<Elements>;
    kernels.dequantize[encoding] = dequantize_rows<Elements>;
  };
  for_each_keyed_code(add_code);
  add_code(kFloat4PairRow, PairedNibbleElements<Float4E2M1Codes>{});
  add_code(kFloat4Row, SingleNibbleElements<Float4E2M1Codes>{});
  add_code(kInt4Row, SingleNibbleElements<Int4Codes>{});
  kernels.list_rows = list_rows;
  kernels.blend = blend_rows;
  kernels.add_to_doubles = add_to_doubles;
  kernels.round_doubles = round_doubles;
  kernels.all_finite = all_finite;
  kernels.soft_cap = soft_cap;
  return kernels;
}

constexpr KernelTable make_table(const char* name, int narrow_rows, double slowness) {
  return {
      .name = name,
      .lanes = kLanes,
      .narrow_rows = narrow_rows,
      .slowness = slowness,
      .narrow = {narrow_kernels<1>(), narrow_kernels<2>(), narrow_kernels<4>()},
      .wide = {wide_kernels<1>(), wide_kernels<2>(), wide_kernels<3>()},
      .int8 = nullptr,
      .bfloat16 = nullptr,
      .rows = row_kernels(),
      .split = split_kernels(),
      .probes = {multiply_adds, read_streams},
  };
}

}  // namespace
}  // namespace splitcore
