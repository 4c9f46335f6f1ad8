// One tile's step of the online softmax.
#pragma once

#include "attention/kernels/exp.h"
#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

template <int kRows>
void softmax_strip(float* scores, int keys, PanelSoftmax& state) noexcept {
  using Layout = ScoreLayout<kRows>;
  // Vectors for one lot of rows are taken this many steps at a time, to hide their latency.
  constexpr int kSteps = 2;
  static_assert(kSteps * Layout::kKeys <= kScoreSlackKeys);
  constexpr int kBatchFloats = kSteps * Layout::kFloats;
  float* const end = scores + keys * kRows;
  SPLITCORE_UNROLL
  for (int i = 0; i < kBatchFloats; i += kLanes) store(end + i, splat(-kInfinity));

  for (int first = 0; first < Layout::kFloats; first += kLanes) {
    const Vec old_max = load(state.max + first);
    Vec tops[kSteps];
    SPLITCORE_UNROLL
    for (Vec& top : tops) top = old_max;
    for (const float* batch = scores; batch < end; batch += kBatchFloats) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        tops[i] = maximum(load(batch + i * Layout::kFloats + first), tops[i]);
      }
    }
    SPLITCORE_UNROLL
    for (int i = 1; i < kSteps; ++i) tops[0] = maximum(tops[i], tops[0]);
    const Vec new_max = Layout::across_keys(tops[0], [](Vec a, Vec b) { return maximum(a, b); });
    // A row that has seen no key yet must not subtract minus infinity from itself.
    const Vec base = new_max == -kInfinity ? Vec{} : new_max;
    Vec rescale[1] = {old_max - base};
    exp_nonpositive(rescale);

    Vec sum{};
    for (float* batch = scores; batch < end; batch += kBatchFloats) {
      Vec weights[kSteps];
      SPLITCORE_UNROLL
      for (int i = 0; i < kSteps; ++i)
        weights[i] = load(batch + i * Layout::kFloats + first) - base;
      exp_nonpositive(weights);
      SPLITCORE_UNROLL
      for (int i = 0; i < kSteps; ++i) {
        store(batch + i * Layout::kFloats + first, weights[i]);
        sum += weights[i];
      }
    }
    sum = Layout::across_keys(sum, [](Vec a, Vec b) { return a + b; });
    store(state.max + first, new_max);
    store(state.sum + first, multiply_add(load(state.sum + first), rescale[0], sum));
    store(state.rescale + first, rescale[0]);
  }
}

}  // namespace
}  // namespace splitcore
