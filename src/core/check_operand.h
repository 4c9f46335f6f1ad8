// Checks of an operand, which is a tensor of floats, or a tensor of codes with its scales.
#pragma once

#include <optional>

#include "core/check.h"
#include "core/stored_rows.h"

namespace splitcore {

// The layout of a call's cache or pool of pages. Calls in layout "thd" store those as "bshd".
constexpr Layout cache_layout(Layout layout) {
  return layout == Layout::kThd ? Layout::kBshd : layout;
}

// Checks an operand in this layout, and returns it as rows. `dtype` carries the float dtype from
// one operand of a call to the next: an operand of floats must have it if it is set, and otherwise
// sets it.
template <class Void>
BasicStoredRows<ByteOf<Void>> check_operand(const Name& name, const BasicOperand<Void>& operand,
                                            Layout layout, std::optional<DType>& dtype);

// Infers the axis order of an operand of 1 to 4 axes that comes without a layout, as in
// `dequantize`. The order is one with which the shape of the operand's scales agrees.
AxisOrder own_axes(const Operand& operand);
// Checks an operand whose axes are in this order, and returns it as rows.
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
