// Fills a kernel table from the generic kernels, for the including file's instruction set.
#pragma once

#include "kernels/masking.h"
#include "kernels/narrow.h"
#include "kernels/probes.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#include "kernels/wide.h"

namespace splitcore {
namespace {

template <class Panel, int kRows>
constexpr PanelKernels shared_stages() {
  PanelKernels kernels{};
  kernels.rows = kRows;
  kernels.pack_queries = Panel::pack_queries;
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

template <class... Elements>
struct ElementList {};
// In the order of `Encoding`.
using ComputeElements = ElementList<Float32Elements, Float16Elements, BFloat16Elements>;

template <int kRows, class... Elements>
constexpr PanelKernels narrow_kernels(ElementList<Elements...> /*encodings*/) {
  using Panel = NarrowPanel<kRows>;
  PanelKernels kernels = shared_stages<Panel, kRows>();
  int encoding = 0;
  ((kernels.score[encoding] = Panel::template score<Elements>,
    kernels.accumulate[encoding++] = Panel::template accumulate<Elements>),
   ...);
  return kernels;
}

template <class... Elements>
constexpr RowKernels row_kernels(ElementList<Elements...> /*encodings*/) {
  return {
      .widen = {widen_rows<Elements>..., widen_rows<Float64Elements>, widen_rows<BoolElements>},
      .narrow = {narrow_row<Elements>...},
      .classify = {classify_mask<Elements>..., classify_mask<Float64Elements>,
                   classify_mask<BoolElements>},
      .list_rows = list_rows,
      .blend = blend_rows,
      .all_finite = all_finite,
  };
}

constexpr KernelTable make_table(const char* name, int narrow_rows, double multiply_add_ns) {
  constexpr ComputeElements kAll;
  return {
      .name = name,
      .lanes = kLanes,
      .narrow_rows = narrow_rows,
      .multiply_add_ns = multiply_add_ns,
      .narrow = {narrow_kernels<1>(kAll), narrow_kernels<2>(kAll), narrow_kernels<4>(kAll)},
      .wide = {wide_kernels<1>(), wide_kernels<2>(), wide_kernels<3>()},
      .rows = row_kernels(kAll),
      .probes = {multiply_adds, read_streams},
  };
}

}  // namespace
}  // namespace splitcore
