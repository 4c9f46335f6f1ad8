// What may be done to a tile's scores between the dot products and the masks.
#pragma once

#include "attention/kernels/exp.h"
#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// For narrow panels: multiplies each key's scores or weights by its factor.
template <int kRows>
void scale_keys(const float* factors, int keys, float* scores) noexcept {
  using Layout = ScoreLayout<kRows>;
  for (int key = 0; key < keys; key += Layout::kKeys, scores += kLanes) {
    // Past the last key, the factors are whatever was left in the buffer.
    const Vec scaled = load(scores) * permute(load(factors + key), Layout::lane_keys());
    store(scores, Layout::lane_keys() + key < keys ? scaled : Vec{});
  }
}

inline void soft_cap(float cap, int count, float* scores) noexcept {
  const float inverse = 1 / cap;
  for (int i = 0; i < count; i += kLanes) store(scores + i, tanh(load(scores + i) * inverse) * cap);
}

template <int kRows>
void subtract_distances(const PanelSlopes& alibi, int keys, float* scores) noexcept {
  using Layout = ScoreLayout<kRows>;
  for (int first = 0; first < Layout::kFloats; first += kLanes) {
    const Vec slope = -load(alibi.slope + first);
    const Vec position = load(alibi.position + first);
    Vec key = __builtin_convertvector(Layout::lane_keys(), Vec);
    for (int step = 0; step < keys; step += Layout::kKeys, key += float{Layout::kKeys}) {
      float* const at = scores + step * kRows + first;
      store(at, multiply_add(slope, magnitude(position - key), load(at)));
    }
  }
}

}  // namespace
}  // namespace splitcore
