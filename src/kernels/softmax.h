// One tile's step of the online softmax.
#pragma once

#include "kernels/exp.h"
#include "kernels/kernel_table.h"
#include "kernels/score_layout.h"

namespace splitcore {
namespace {

template <int kRows>
void softmax_tile(float* scores, int keys, PanelSoftmax& state) noexcept {
  using Layout = ScoreLayout<kRows>;
  constexpr int kVectors = Layout::kVectors;
  float* const end = scores + keys * kRows;
  if constexpr (kRows < kLanes) store(end, splat(-kInfinity));

  Vec top[kVectors];
  SPLITCORE_UNROLL
  for (int v = 0; v < kVectors; ++v) top[v] = load(state.max + v * kLanes);
  for (const float* step = scores; step < end; step += Layout::kFloats) {
    SPLITCORE_UNROLL
    for (int v = 0; v < kVectors; ++v) top[v] = maximum(load(step + v * kLanes), top[v]);
  }

  SPLITCORE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Vec new_max = Layout::across_keys(top[v], [](Vec a, Vec b) { return maximum(a, b); });
    // A row that has seen no key yet must not subtract minus infinity from itself.
    const Vec base = new_max == -kInfinity ? Vec{} : new_max;
    const Vec rescale = exp_nonpositive(load(state.max + v * kLanes) - base);
    Vec sum{};
    for (float* step = scores; step < end; step += Layout::kFloats) {
      const Vec weights = exp_nonpositive(load(step + v * kLanes) - base);
      store(step + v * kLanes, weights);
      sum += weights;
    }
    sum = Layout::across_keys(sum, [](Vec a, Vec b) { return a + b; });
    store(state.max + v * kLanes, new_max);
    store(state.sum + v * kLanes, multiply_add(load(state.sum + v * kLanes), rescale, sum));
    store(state.rescale + v * kLanes, rescale);
  }
}

}  // namespace
}  // namespace splitcore
