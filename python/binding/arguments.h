// Python objects to the library's types.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "names.h"

namespace splitcore::binding {

// Views what `_arrays.lend` returns, and keeps that memory alive. It is destroyed with the GIL
// held.
class Loans {
 public:
  Loans() { held_.reserve(kUsualCount); }

  TensorView view(nb::handle loan, std::string_view name);
  MutableTensorView mutable_view(nb::handle loan, std::string_view name);
  std::optional<TensorView> optional_view(nb::handle loan, std::string_view name);
  // From `_quantized.lend_operand`.
  Operand operand(nb::handle loan, std::string_view name);
  MutableOperand mutable_operand(nb::handle loan, std::string_view name);
  Outputs outputs(nb::handle out, nb::handle lse);
  // From `_mask.lend_mask`.
  Mask mask(nb::handle fields);

 private:
  static constexpr size_t kUsualCount = 6;

  // Whichever of the two keeps the memory alive.
  struct Held {
    nb::object exporter;
    nb::ndarray<nb::ro> array;
  };

  nb::dlpack::dltensor borrow(nb::handle exporter, std::string_view name);

  std::vector<Held> held_;
};

nb::tuple to_tuple(const Dims& dims);

}  // namespace splitcore::binding
