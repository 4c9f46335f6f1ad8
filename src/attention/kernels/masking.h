// The kernels that classify masks and apply them to scores. To hide a score they overwrite it with
// minus infinity, because adding minus infinity would leave a NaN as it is.
#pragma once

#include "attention/kernels/kernel_table.h"
#include "attention/kernels/score_layout.h"
#include "rows/kernels/convert.h"

namespace splitcore {
namespace {

// Reads rows of a dense mask or a bias, whose elements are `stride` bytes apart. Returns kEmpty if
// they hide every key, kFull if they change no score, and otherwise kPartial.
template <class Elements>
Visibility classify_mask(const RowList& rows, int64_t stride) noexcept {
  IntVec shows{};
  IntVec changes{};
  for (int row = 0; row < rows.count; ++row) {
    // A broadcast mask gives several heads or queries the same row.
    if (row > 0 && rows.row(row) == rows.row(row - 1)) continue;
    for_each_vector<Elements>(rows.row(row), stride, rows.width,
                              [&](int64_t /*column*/, Vec bias, int count) {
                                shows |= (bias != -kInfinity) & (lane_indices() < count);
                                changes |= bias != 0;
                              });
    if (any(shows) && any(changes)) return Visibility::kPartial;
  }
  return any(shows) ? Visibility::kFull : Visibility::kEmpty;
}

// Hides the scores, [keys][kRows], of the keys outside each row's windows. It may write up to the
// next whole vector of scores.
template <int kRows>
void hide_outside(const PanelWindows& windows, int keys, float* scores) noexcept {
  using Layout = ScoreLayout<kRows>;
  for (int v = 0; v < Layout::kVectors; ++v) {
    const auto prefix_end = load_as<IntVec>(windows.prefix_end + v * kLanes);
    const auto begin = load_as<IntVec>(windows.begin + v * kLanes);
    const auto end = load_as<IntVec>(windows.end + v * kLanes);
    const auto hide_between = [&](int first, int end_key) {
      IntVec key = Layout::lane_keys() + first;
      for (; first < end_key; first += Layout::kKeys, key += Layout::kKeys) {
        float* const at = scores + first * kRows + v * kLanes;
        const IntVec visible = (key < prefix_end) | (~(key < begin) & (key < end));
        store(at, visible ? load(at) : splat(-kInfinity));
      }
    };
    hide_between(0, windows.common_begin);
    hide_between(windows.common_end / Layout::kKeys * Layout::kKeys, keys);
  }
}

SPLITCORE_INLINE void add_or_hide(float* scores, Vec bias) {
  store(scores, bias == -kInfinity ? bias : load(scores) + bias);
}

// Adds `bias`, float32 [kRows][pitch], to `scores`, [keys][kRows]. A bias of minus infinity hides
// the score. Both arrays need room up to the next multiple of kLanes keys.
template <int kRows>
void add_bias(const float* bias, int pitch, int keys, float* scores) noexcept {
  if constexpr (kRows < kLanes) {
    for (int key = 0; key < keys; key += kLanes / kRows) {
      Vec gathered{};
      SPLITCORE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        gathered[lane] = bias[lane % kRows * pitch + key + lane / kRows];
      }
      add_or_hide(scores + key * kRows, gathered);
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
