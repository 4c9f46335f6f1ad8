#pragma once

#include <optional>

#include "core/check.h"
#include "core/stored_rows.h"

namespace splitcore {

// Packed layouts store caches and pools as "bshd" does.
constexpr Layout cache_layout(Layout layout) {
  return layout == Layout::kThd ? Layout::kBshd : layout;
}

// An operand of floats must have `dtype` if that is set, and sets it otherwise.
template <class Void>
BasicStoredRows<ByteOf<Void>> check_operand(const Name& name, const BasicOperand<Void>& operand,
                                            Layout layout, std::optional<DType>& dtype);

// For an operand of any rank up to 4, given without a layout: one that its scales agree with.
AxisOrder own_axes(const Operand& operand);
StoredRows check_operand(const Name& name, const Operand& operand, AxisOrder axes);

// Calls visit(name, tensor) for the operand's data, scale and offset.
template <class Void, class Visit>
void for_each_tensor(std::string_view name, const BasicOperand<Void>& operand, const Visit& visit) {
  visit(Name(name), operand.data);
  if (const auto& quantization = operand.quantization) {
    visit(Name(name, "scale"), quantization->scale);
    if (quantization->offset) visit(Name(name, "offset"), *quantization->offset);
  }
}

}  // namespace splitcore
