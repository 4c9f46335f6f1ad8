// The kernels that adjust scores after the dot products and before the masks. Scores are float32
// [keys][kRows], and each kernel may read and write them up to the next whole vector.
#pragma once

#include "attention/kernels/exp.h"
#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"

namespace splitcore {
namespace {

// Multiplies each key's scores or weights by its factor, and zeroes the rest of the last vector. It
// assumes that kRows <= kLanes, as in decode panels, and reads up to a vector past the last factor.
template <int kRows>
void scale_keys(const float* factors, int keys, float* scores) noexcept {
  using Layout = ScoreLayout<kRows>;
  const auto scaled = [&](int64_t key) {
    return load(scores + key * kRows) * permute(load(factors + key), Layout::lane_keys());
  };
  int key = 0;
  for (; key + Layout::kKeys <= keys; key += Layout::kKeys)
    store(scores + key * kRows, scaled(key));
  // Past the last key the buffer holds stale factors, so zeros are stored in those lanes.
  if (key < keys)
    store(scores + key * kRows, Layout::lane_keys() + key < keys ? scaled(key) : Vec{});
}

// Replaces each of `count` scores by cap * tanh(score / cap).
inline void soft_cap(float cap, int count, float* scores) noexcept {
  const float inverse = 1 / cap;
  for (int i = 0; i < count; i += kLanes) store(scores + i, tanh(load(scores + i) * inverse) * cap);
}

// Applies ALiBi: score -= slope * |position - key|, with keys counted from the strip's first.
template <int kRows>
void subtract_distances(const PanelSlopes& alibi, int keys, float* scores) noexcept {
  using Layout = ScoreLayout<kRows>;
  for (int first = 0; first < Layout::kFloats; first += kLanes) {
    const Vec slope = -load(alibi.slope + first);
    const Vec position = load(alibi.position + first);
    Vec key = __builtin_convertvector(Layout::lane_keys(), Vec);
    for (int first_key = 0; first_key < keys;
         first_key += Layout::kKeys, key += float{Layout::kKeys}) {
      float* const at = scores + first_key * kRows + first;
      store(at, multiply_add(slope, magnitude(position - key), load(at)));
    }
  }
}

}  // namespace
}  // namespace splitcore
