// Finds an operand's rows, reads elements of any dtype as float32, and stores results.
#pragma once

#include <cfloat>

#include "attention/cuda/attention_job.h"
#include "attention/cuda/gpu_tiles.h"
#include "runtime/cuda/vectors.h"
#include "runtime/cuda/warp.h"

namespace splitcore::cuda {

inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

template <DType kDType>
SPLITCORE_DEVICE float read_as(const void* from) {
  if constexpr (kDType == DType::kFloat16) {
    return from_float16(load<uint16_t>(from));
  } else if constexpr (kDType == DType::kBFloat16) {
    return bits_as<float>(uint32_t{load<uint16_t>(from)} << 16);
  } else if constexpr (kDType == DType::kFloat64) {
    // A finite value is clamped to float32's range, since only minus infinity may hide a key.
    const auto value = load<double>(from);
    const auto rounded = static_cast<float>(value);
    return std::isinf(rounded) && rounded != value ? copysignf(FLT_MAX, rounded) : rounded;
  } else {
    return load<float>(from);
  }
}

// Reads a float of any dtype, or an MX scale, which is an 8-bit exponent (E8M0).
SPLITCORE_DEVICE float read_float(DType dtype, const void* from) {
  if (dtype == DType::kFloat32) return read_as<DType::kFloat32>(from);
  if (dtype == DType::kFloat16) return read_as<DType::kFloat16>(from);
  if (dtype == DType::kBFloat16) return read_as<DType::kBFloat16>(from);
  if (dtype == DType::kFloat64) return read_as<DType::kFloat64>(from);
  const uint32_t exponent = load<uint8_t>(from);
  // The top mantissa bit makes code 0 into 2^-127, and code 255 into NaN.
  return bits_as<float>(exponent << 23 | (exponent == 0 || exponent == 255 ? 0x400000U : 0U));
}

// Decodes the two 8-bit codes in the low half of a word.
template <DType kCodes>
SPLITCORE_DEVICE Vector<float, 2> decode_pair(uint32_t codes) {
  if constexpr (kCodes == DType::kInt8) {
    // Putting code + 128 in the mantissa of 2^23, and subtracting, is faster than a conversion.
    const auto decode = [](uint32_t code) {
      return bits_as<float>(0x4B000080U ^ (code & 0xFF)) - (0x1p23F + 128);
    };
    return {decode(codes), decode(codes >> 8)};
  } else {
    // Both formats are decoded by way of float16. E5M2 is the top byte of a float16. E4M3 has one
    // exponent bit fewer, and an exponent bias that is 8 lower, which `kUnit` corrects.
    uint32_t halves = (codes & 0xFF) << 8 | (codes & 0xFF00) << 16;
    if constexpr (kCodes == DType::kFloat8E4M3) {
      const uint32_t magnitudes = halves >> 1 & 0x3F803F80;
      // Only the NaN code, all ones, carries into the spare exponent bit.
      halves = (halves & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    }
    constexpr float kUnit = kCodes == DType::kFloat8E4M3 ? 256 : 1;
    return {from_float16(static_cast<uint16_t>(halves)) * kUnit,
            from_float16(static_cast<uint16_t>(halves >> 16)) * kUnit};
  }
}

// Decodes one code of any format, which lies in the low bits of `code`.
SPLITCORE_DEVICE float decode(DType codes, uint32_t code) {
  if (codes == DType::kInt8) return decode_pair<DType::kInt8>(code).at[0];
  if (codes == DType::kFloat8E4M3) return decode_pair<DType::kFloat8E4M3>(code).at[0];
  if (codes == DType::kFloat8E5M2) return decode_pair<DType::kFloat8E5M2>(code).at[0];
  if (codes == DType::kInt4 || codes == DType::kInt4Pair) {
    return static_cast<float>(static_cast<int>(code & 7) - static_cast<int>(code & 8));
  }
  // The remaining format is E2M1. Its bits go into a float16, whose exponent bias is 14 higher.
  return from_float16(static_cast<uint16_t>((code & 8) << 12 | (code & 7) << 9)) * 0x1p14F;
}

// The addresses of one row's data, scales and offsets. `data` is null if there is no row.
struct RowStart {
  const std::byte* data = nullptr;
  const std::byte* scale = nullptr;
  const std::byte* offset = nullptr;
};

// One row of an operand. `outer` counts sequences, or the pages of a pool.
struct OperandRow {
  int64_t outer = -1;  // Negative if there is no row.
  int64_t head = 0;
  int64_t slot = 0;
};

SPLITCORE_DEVICE RowStart start_of(const JobOperand& operand, OperandRow index) {
  if (index.outer < 0) return {};
  RowStart start{operand.data.row(index.outer, index.head, index.slot)};
  if (operand.scale.data != nullptr) {
    start.scale =
        operand.scale.row(index.outer, index.head, index.slot >> operand.scale_token_shift);
  }
  if (operand.offset.data != nullptr) {
    start.offset = operand.offset.row(index.outer, index.head, index.slot);
  }
  return start;
}

// Returns the `start` that lane `lane` passed.
SPLITCORE_DEVICE RowStart shuffle_start(const JobOperand& operand, RowStart start, int lane) {
  RowStart other{shuffle(start.data, lane)};
  if (operand.scale.data != nullptr) other.scale = shuffle(start.scale, lane);
  if (operand.offset.data != nullptr) other.offset = shuffle(start.offset, lane);
  return other;
}

SPLITCORE_DEVICE float dequantize(const JobOperand& operand, RowStart row, int column,
                                  uint32_t code) {
  const auto factor = [](const RowArray& array, const std::byte* start, int index) {
    return read_float(array.dtype, start + index * array.element_stride_bytes);
  };
  float value = decode(operand.data.dtype, code);
  if (operand.offset.data != nullptr) value += factor(operand.offset, row.offset, column);
  return value * factor(operand.scale, row.scale, column >> operand.scale_column_shift);
}

// Returns a column's code in the low bits. The bits above it may hold the next column's.
SPLITCORE_DEVICE uint32_t read_code(const RowArray& codes, RowStart row, int column) {
  const int in_pairs = holds_pairs(codes.dtype) ? 1 : 0;
  const uint32_t byte = load<uint8_t>(row.data + (column >> in_pairs) * codes.element_stride_bytes);
  return byte >> 4 * (column & in_pairs);
}

SPLITCORE_DEVICE float read_value(const JobOperand& operand, RowStart row, int column) {
  const RowArray& data = operand.data;
  if (operand.scale.data != nullptr)
    return dequantize(operand, row, column, read_code(data, row, column));
  return read_float(data.dtype, row.data + column * data.element_stride_bytes);
}

SPLITCORE_DEVICE uint32_t pack_pair_as(DType dtype, float low, float high) {
  return dtype == DType::kFloat16 ? pack_pair<DType::kFloat16>(low, high)
                                  : pack_pair<DType::kBFloat16>(low, high);
}

// Stores `values` times `factor` in four columns of a row, starting at `column`, which is a
// multiple of 4. Columns past the row's end are not written.
SPLITCORE_DEVICE void store_quad(const RowFormat& format, std::byte* row, int column, Quad values,
                                 float factor) {
  SPLITCORE_UNROLL
  for (float& value : values.at) value *= factor;
  std::byte* const first = row + column * format.element_stride_bytes;
  const bool is_float32 = format.dtype == DType::kFloat32;
  if (format.takes_quads && is_float32) {
    store(first, values);
  } else if (format.takes_quads) {
    store(first, Vector<uint32_t, 2>{pack_pair_as(format.dtype, values.at[0], values.at[1]),
                                     pack_pair_as(format.dtype, values.at[2], values.at[3])});
  } else {
    SPLITCORE_UNROLL
    for (int index = 0; index < 4; ++index) {
      if (column + index >= format.width) break;
      std::byte* const to = first + index * format.element_stride_bytes;
      if (is_float32) {
        store(to, values.at[index]);
      } else {
        store(to, static_cast<uint16_t>(pack_pair_as(format.dtype, values.at[index], 0)));
      }
    }
  }
}

}  // namespace splitcore::cuda
