#include "attention/cpu/large_values.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace splitcore {
namespace {

// The factor for the weights of a row that overflowed. No weight is above 1.5, so a segment's
// scaled weights add up to at most 3/4, and the accumulator cannot overflow.
constexpr float kScale = 0.5F / (Tiling::kSegmentStrips * kMaxStripKeys);

}  // namespace

LargeValues::LargeValues(Arena& arena, const Tiling& tiling)
    : width_(tiling.shape.v_width), overflowed_(arena.take<bool>(tiling.block_rows)) {}

bool LargeValues::find(const RunContext& run, BlockPanels& panels) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  bool found = false;
  for (const Panel& panel : panels.all()) {
    const float* accumulator = panels.unpack(run, panel);
    for (int row = 0; row < panel.used_rows; ++row, accumulator += panels.pitch()) {
      // A row with a NaN score has a NaN sum and accumulator. That is the right result, and not an
      // overflow.
      const bool overflowed = is_finite(panel.softmax.sum[row]) &&
                              !std::all_of(accumulator, accumulator + width_, is_finite);
      overflowed_[panel.first_block_row + row] = overflowed;
      found = found || overflowed;
    }
  }
  return found;
}

void LargeValues::scale_down(const Panel& panel, int64_t keys, float* weights) const {
  for (int row = 0; row < panel.used_rows; ++row) {
    if (!overflowed_[panel.first_block_row + row]) continue;
    for (int64_t key = 0; key < keys; ++key) weights[key * panel.kernels->rows + row] *= kScale;
  }
}

void LargeValues::restore(int block_row, RowResult& result) const {
  if (!overflowed_[block_row]) return;
  // Rounding may take the weighted mean just past the largest float. It is clamped, because the
  // true mean of finite values is finite.
  constexpr float kLargest = std::numeric_limits<float>::max();
  const float factor = result.factor / kScale;
  for (float& value : std::span(result.values, width_)) {
    if (std::isfinite(value)) value = std::clamp(value * factor, -kLargest, kLargest);
  }
  result.factor = 1;
}

}  // namespace splitcore
