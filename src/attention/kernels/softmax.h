#pragma once

#include "attention/kernels/exp.h"
#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// Advances the online softmax over one strip. For each row, it computes:
//
//   new_max = max(state.max, the row's scores)
//   weight = exp(score - new_max), which replaces the score
//   state.rescale = exp(state.max - new_max)
//   state.sum = state.sum * state.rescale + the sum of the row's weights
//   state.max = new_max
//
// `scores` is float32 [keys][kRows], with room for kScoreSlackKeys more keys. The weights after the
// last key are zero, at least up to a whole vector.
template <int kRows>
void softmax_strip(float* scores, int keys, PanelSoftmax& state) noexcept {
  using Layout = ScoreLayout<kRows>;
  // Each iteration takes this many of ScoreLayout's groups of keys, to hide their latency.
  constexpr int kGroups = 2;
  static_assert(kGroups * Layout::kKeys <= kScoreSlackKeys);
  constexpr int kIterationFloats = kGroups * Layout::kFloats;
  float* const end = scores + keys * kRows;
  // Pad with hidden scores, so that the loops below need no special last iteration.
  SPLITCORE_UNROLL
  for (int i = 0; i < kIterationFloats; i += kLanes) store(end + i, splat(-kInfinity));

  for (int first = 0; first < Layout::kFloats; first += kLanes) {
    const Vec old_max = load(state.max + first);
    Vec tops[kGroups];
    SPLITCORE_UNROLL
    for (Vec& top : tops) top = old_max;
    for (const float* at = scores; at < end; at += kIterationFloats) {
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        tops[i] = maximum(load(at + i * Layout::kFloats + first), tops[i]);
      }
    }
    SPLITCORE_UNROLL
    for (int i = 1; i < kGroups; ++i) tops[0] = maximum(tops[i], tops[0]);
    const Vec new_max = Layout::across_keys(tops[0], [](Vec a, Vec b) { return maximum(a, b); });
    // A row that has seen no key yet must not subtract minus infinity from itself.
    const Vec base = new_max == -kInfinity ? Vec{} : new_max;
    Vec rescale[1] = {old_max - base};
    exp_nonpositive(rescale);

    Vec sum{};
    for (float* at = scores; at < end; at += kIterationFloats) {
      Vec weights[kGroups];
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) weights[i] = load(at + i * Layout::kFloats + first) - base;
      exp_nonpositive(weights);
      SPLITCORE_UNROLL
      for (int i = 0; i < kGroups; ++i) {
        store(at + i * Layout::kFloats + first, weights[i]);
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
