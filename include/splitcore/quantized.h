#pragma once

#include <cstdint>
#include <optional>

#include "splitcore/executor.h"
#include "splitcore/tensor.h"

namespace splitcore {

/// docs/caches.md gives each format's bytes.
enum class Format : uint8_t { kInt8, kInt4, kFp8E4M3, kFp8E5M2, kMxFp8, kMxFp4 };

/// The axis along which 32 elements of an MX format share a scale.
enum class BlockAxis : uint8_t { kDim, kTokens };

/// What shares a scale in the other formats.
enum class Per : uint8_t { kTensor, kHead, kChannel, kToken };

/// How to read stored codes: value = (code + offset) * scale.
template <class Void>
struct BasicQuantization {
  Format format = Format::kInt8;
  /// Floats that broadcast against the data or, for MX formats, one E8M0 byte for each block.
  BasicTensorView<Void> scale;
  std::optional<BasicTensorView<Void>> offset = {};
  BlockAxis block_axis = BlockAxis::kDim;
  /// Needed only where an odd width leaves half of a row's last byte unused.
  std::optional<int64_t> width = {};
};

/// A tensor of floats, or of codes with their quantization.
template <class Void>
struct BasicOperand {
  BasicTensorView<Void> data;
  std::optional<BasicQuantization<Void>> quantization;

  BasicOperand() = default;
  template <class Other>
  BasicOperand(const BasicTensorView<Other>& floats) : data(floats) {}
  BasicOperand(const BasicTensorView<Void>& codes, const BasicQuantization<Void>& quantization)
      : data(codes), quantization(quantization) {}

  template <std::same_as<void> Mutable>
  BasicOperand(const BasicOperand<Mutable>& other) requires std::is_const_v<Void>
      : data(other.data) {
    if (const auto& from = other.quantization) {
      quantization = {from->format, from->scale, from->offset, from->block_axis, from->width};
    }
  }
};

using Quantization = BasicQuantization<const void>;
using MutableQuantization = BasicQuantization<void>;
using Operand = BasicOperand<const void>;
using MutableOperand = BasicOperand<void>;

struct QuantizeOptions {
  Format format = Format::kInt8;
  Per per = Per::kToken;
  BlockAxis block_axis = BlockAxis::kDim;
  Layout layout = Layout::kBhsd;
};

/// The arrays that `quantize` fills.
struct QuantizedShapes {
  Dims data;
  DType data_dtype;
  Dims scale;
  DType scale_dtype;
};

QuantizedShapes quantized_shapes(const TensorView& x, const QuantizeOptions& options);

/// Chooses scales for `x` and stores its codes. Returns the two arrays as an operand.
MutableOperand quantize(const TensorView& x, const MutableTensorView& data,
                        const MutableTensorView& scale, const QuantizeOptions& options,
                        Executor* executor = nullptr);

/// The shape of the values that an operand stands for.
Dims value_shape(const Operand& operand);

/// `out` is float32.
void dequantize(const Operand& operand, const MutableTensorView& out, Executor* executor = nullptr);

}  // namespace splitcore
