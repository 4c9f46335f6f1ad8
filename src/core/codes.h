// Rounding to the quantised formats' codes: to nearest, ties to even, saturating.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "splitcore/tensor.h"

namespace splitcore {

struct CodeFormat {
  int bits;
  float lowest;
  float highest;
  int mantissa_bits = -1;  // Negative for integers.
  int exponent_bias = 0;
  uint8_t nan = 0;  // Zero if there is none.

  // NaN, as from a scale of 0 or NaN, gives code 0.
  uint8_t encode(float value) const {
    value = std::isnan(value) ? 0 : std::clamp(value, lowest, highest);
    if (mantissa_bits < 0) return round_small(value) & ((1 << bits) - 1);
    // Count in units of the value's last place. Subnormals share the lowest exponent, and a
    // mantissa that rounds up carries into the exponent by itself.
    const auto magnitude = std::bit_cast<uint32_t>(std::abs(value));
    const int exponent = std::max(static_cast<int>(magnitude >> 23) - 127, 1 - exponent_bias);
    const auto per_unit = std::bit_cast<float>((127 + mantissa_bits - exponent) << 23);
    const int code =
        ((exponent + exponent_bias - 1) << mantissa_bits) + round_small(std::abs(value) * per_unit);
    return code | static_cast<int>(std::signbit(value)) << (bits - 1);
  }

 private:
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  static int round_small(float value) {
    return std::bit_cast<int32_t>(value + 0x1.8p23F) - std::bit_cast<int32_t>(0x1.8p23F);
  }
};

constexpr CodeFormat code_format(DType dtype) {
  switch (dtype) {
    case DType::kFloat8E4M3:
      return {8, -448, 448, 3, 7, 0x7F};
    case DType::kFloat8E5M2:
      return {8, -57344, 57344, 2, 15, 0x7E};
    case DType::kFloat4E2M1:
    case DType::kFloat4E2M1Pair:
      return {4, -6, 6, 1, 1};
    case DType::kInt4:
    case DType::kInt4Pair:
      return {4, -8, 7};
    default:
      return {8, -128, 127};
  }
}

inline constexpr uint8_t kE8M0NaN = 0xFF;

// An MX scale: the power of two that puts the block's largest magnitude in the
// format's top binade.
inline uint8_t mx_scale(float largest, const CodeFormat& format) {
  if (!std::isfinite(largest)) return kE8M0NaN;
  const auto exponent = [](float value) { return std::bit_cast<int32_t>(value) >> 23; };
  return std::max(exponent(largest) - exponent(format.highest) + 127, 0);
}

inline constexpr std::array<float, 256> kE8M0Values = [] {
  std::array<float, 256> values{0x1p-127F};
  for (int code = 1; code < kE8M0NaN; ++code) values[code] = std::bit_cast<float>(code << 23);
  values[kE8M0NaN] = std::numeric_limits<float>::quiet_NaN();
  return values;
}();

}  // namespace splitcore
