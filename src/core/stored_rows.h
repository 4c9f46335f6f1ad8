#pragma once

#include <optional>

#include "core/row_array.h"
#include "splitcore/quantized.h"

namespace splitcore {

inline constexpr int kMxBlock = 32;

constexpr bool is_mx(Format format) { return format == Format::kMxFp8 || format == Format::kMxFp4; }

// A checked operand. `data` has the width of the values, and a dtype that names the codes.
template <class Byte>
struct BasicStoredRows {
  BasicRowArray<Byte> data;
  std::optional<BasicRowArray<Byte>> scale = {};
  std::optional<BasicRowArray<Byte>> offset = {};
  std::optional<BlockAxis> mx_axis = {};

  // The token index of a slot's scale.
  int64_t scale_token(int64_t slot) const {
    return mx_axis == BlockAxis::kTokens ? slot / kMxBlock : slot;
  }

  // Whether scales or offsets change from one column to the next.
  bool varies_by_column() const {
    return mx_axis != BlockAxis::kDim && scale &&
           (scale->width > 1 || (offset && offset->width > 1));
  }
};

using StoredRows = BasicStoredRows<const std::byte>;
using MutableStoredRows = BasicStoredRows<std::byte>;

}  // namespace splitcore
