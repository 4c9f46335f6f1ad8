// Python objects to the library's types.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <string_view>
#include <vector>

#include "splitcore/splitcore.h"

namespace splitcore::binding {

namespace nb = nanobind;

// Views what `_arrays.lend` returns, and keeps that memory alive. It is destroyed with the GIL
// held.
class Loans {
 public:
  Loans() { held_.reserve(kUsualCount); }

  TensorView view(nb::handle loan, std::string_view name);
  MutableTensorView mutable_view(nb::handle loan, std::string_view name);
  Outputs outputs(nb::handle out, nb::handle lse);
  // From `Mask._lend`.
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

DType dtype_named(std::string_view text, std::string_view name);
std::string_view name_of(DType dtype);
nb::dlpack::dtype dlpack_dtype(DType dtype);
Layout layout_named(nb::handle text);

}  // namespace splitcore::binding
