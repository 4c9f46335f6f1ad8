#include "attention/cpu/non_finite_values.h"

#include <algorithm>
#include <cmath>

#include "attention/geometry/softmax_state.h"

namespace splitcore {

void clean_scales(std::span<float> scales) {
  std::ranges::replace_if(
      scales, [](float scale) { return !std::isfinite(scale); }, 0.0F);
}

NonFiniteValues::NonFiniteValues(Arena& arena, const Tiling& tiling)
    : kernels_(tiling.kernels().vectors), width_(tiling.padded(tiling.shape.v_width)) {
  const int keys = tiling.most_strip_keys();
  keys_ = arena.take<int64_t>(keys);
  extracted_ = arena.take<float>(keys * width_);
  credited_ = arena.take<float>(tiling.block_rows * width_);
}

void NonFiniteValues::reset(int block_rows) { std::fill_n(credited_, block_rows * width_, 0.0F); }

void NonFiniteValues::extract(OperandStrip& values) {
  const auto is_finite = [](float value) { return std::isfinite(value); };
  // The kernels multiply MX codes by their scales, which can overflow. Every code is below 2^16, so
  // that takes a scale of at least 2^112.
  const float least_unsafe = values.has_mx_blocks() ? 0x1p112F : INFINITY;
  const auto is_safe = [=](float scale) { return std::abs(scale) < least_unsafe; };
  count_ = 0;
  const float* row = values.staged();
  const std::span<float> scales = values.scales();
  const Range keys = values.keys();
  const int64_t scales_per_key = std::ssize(scales) / keys.size();
  for (int64_t key = keys.begin; key < keys.end; ++key, row += values.pitch()) {
    const std::span of_key = scales.subspan((key - keys.begin) * scales_per_key, scales_per_key);
    if (std::ranges::all_of(of_key, is_safe) && kernels_.all_finite(row, width_)) continue;
    float* const extracted = extracted_ + count_ * width_;
    for (int64_t column = 0; column < width_; ++column) {
      const int64_t block = scales_per_key > 1 ? column / kMxBlock : 0;
      const float value = of_key.empty() ? row[column] : row[column] * of_key[block];
      extracted[column] = is_finite(value) ? 0 : value;
    }
    clean_scales(of_key);
    keys_[count_++] = key;
  }
  // This loop comes last, because `zero_element` may reuse the buffer of the staged rows.
  for (int64_t index = 0; index < count_; ++index) {
    for (int64_t column = 0; column < values.width(); ++column) {
      if (extracted_[index * width_ + column] != 0) values.zero_element(keys_[index], column);
    }
  }
}

void NonFiniteValues::credit(const Panel& panel, Range keys, const float* scores) {
  for (int index = 0; index < count_; ++index) {
    const int64_t key = keys_[index];
    if (!keys.contains({key, key + 1})) continue;
    for (int row = 0; row < panel.used_rows; ++row) {
      if (scores[(key - keys.begin) * panel.kernels->rows + row] == kMinusInfinity) continue;
      kernels_.blend(credited_ + (panel.first_block_row + row) * width_, 1,
                     extracted_ + index * width_, 1, static_cast<int>(width_));
    }
  }
}

void NonFiniteValues::add_to(int block_row, float* accumulator) const {
  kernels_.blend(accumulator, 1, credited_ + block_row * width_, 1, static_cast<int>(width_));
}

}  // namespace splitcore
