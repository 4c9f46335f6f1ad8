#pragma once

#include <optional>

#include "core/row_array.h"
#include "splitcore/quantized.h"

namespace splitcore {

// The number of elements in an MX block. They have a common scale.
inline constexpr int kMxBlock = 32;

constexpr bool is_mx(Format format) { return format == Format::kMxFp8 || format == Format::kMxFp4; }

// A checked operand: rows of floats, or rows of codes with their scales and any offsets. For codes,
// `data.width` counts codes and not bytes, and `data.dtype` names their encoding even if the caller
// passed uint8.
template <class Byte>
struct BasicStoredRows {
  BasicRowArray<Byte> data;
  std::optional<BasicRowArray<Byte>> scale = {};
  std::optional<BasicRowArray<Byte>> offset = {};
  std::optional<BlockAxis> mx_axis = {};  // Set only for an MX format.

  // The index, on the token axis of `scale`, of the scale for a slot.
  int64_t scale_token(int64_t slot) const {
    return mx_axis == BlockAxis::kTokens ? slot / kMxBlock : slot;
  }

  // True if each column has its own scale or offset. MX blocks along a row do not count.
  bool varies_by_column() const {
    return mx_axis != BlockAxis::kDim && scale &&
           (scale->width > 1 || (offset && offset->width > 1));
  }
};

using StoredRows = BasicStoredRows<const std::byte>;
using MutableStoredRows = BasicStoredRows<std::byte>;

}  // namespace splitcore
