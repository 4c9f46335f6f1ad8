// Masks for partial tiles. A hidden score is replaced and not added to, since it may be NaN.
#pragma once

#include "kernels/kernel_table.h"
#include "kernels/score_layout.h"

namespace splitcore {
namespace {

template <int kRows>
void hide_outside(const PanelWindows& windows, int keys, float* scores) noexcept {
  using Layout = ScoreLayout<kRows>;
  for (int v = 0; v < Layout::kVectors; ++v) {
    const auto prefix_end = load_as<IntVec>(windows.prefix_end + v * kLanes);
    const auto begin = load_as<IntVec>(windows.begin + v * kLanes);
    const auto end = load_as<IntVec>(windows.end + v * kLanes);
    IntVec key = Layout::lane_keys();
    for (int first = 0; first < keys; first += Layout::kKeys, key += Layout::kKeys) {
      float* const at = scores + first * kRows + v * kLanes;
      const IntVec visible = (key < prefix_end) | (~(key < begin) & (key < end));
      store(at, visible ? load(at) : splat(-kInfinity));
    }
  }
}

SPLITCORE_INLINE void add_or_hide(float* scores, Vec bias) {
  store(scores, bias == -kInfinity ? bias : load(scores) + bias);
}

template <int kRows>
void add_bias(const float* bias, int pitch, int keys, float* scores) noexcept {
  if constexpr (kRows < kLanes) {
    for (int key = 0; key < keys; key += kLanes / kRows) {
      Vec step{};
      SPLITCORE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        step[lane] = bias[lane % kRows * pitch + key + lane / kRows];
      }
      add_or_hide(scores + key * kRows, step);
    }
  } else {
    for (int key = 0; key < keys; key += kLanes) {
      for (int row = 0; row < kRows; row += kLanes) {
        Vec square[kLanes];
        load_transposed(bias + row * pitch + key, pitch, square);
        SPLITCORE_UNROLL
        for (int i = 0; i < kLanes; ++i) add_or_hide(scores + (key + i) * kRows + row, square[i]);
      }
    }
  }
}

}  // namespace
}  // namespace splitcore
