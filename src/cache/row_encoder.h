#pragma once

#include <array>

#include "core/codes.h"
#include "core/stated_limits.h"
#include "core/stored_rows.h"
#include "rows/kernel_table.h"

namespace splitcore {

// One row as float32, readable up to a whole vector.
using FloatRow = std::array<float, kMaxWidth>;

void read_row(const RowKernels& kernels, const RowArray& array, RowIndex at, int64_t width,
              FloatRow& values);

// The larger magnitude; infinite if either is not finite.
inline float larger_magnitude(float largest, float value) {
  const auto bits = std::bit_cast<int32_t>(value) & 0x7FFFFFFF;
  return std::bit_cast<float>(
      std::min(std::max(std::bit_cast<int32_t>(largest), bits), 0x7F800000));
}

// The scale that takes this magnitude to the format's highest code. It is NaN for infinity.
float scale_for(float largest, const CodeFormat& format);

// Whether each token of each head has a scale, or blocks of scales, of its own.
bool has_token_scales(const MutableStoredRows& target);

// The largest finite value of float16, bfloat16 or float32.
float largest_finite(DType dtype);

// The largest magnitude that still reads back finite from floats, or from codes with token scales.
float largest_storable(const MutableStoredRows& target);

// Stores rows of values in an array of floats or codes.
class RowEncoder {
 public:
  // With `choose_scales`, the target has token scales, which are then written. Else they are read.
  RowEncoder(const RowKernels& kernels, const MutableStoredRows& target, bool choose_scales);

  void write(RowIndex at, const FloatRow& values);

 private:
  void write_token_scales(RowIndex at, const FloatRow& values) const;
  void read_factors(const MutableRowArray& array, RowIndex at, FloatRow& factors) const;

  const RowKernels& kernels_;
  const MutableStoredRows& target_;
  bool choose_scales_;
  CodeFormat format_;
  FloatRow scales_;
  FloatRow offsets_{};
};

}  // namespace splitcore
