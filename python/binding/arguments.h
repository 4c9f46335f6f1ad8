// Python objects to the library's types.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "names.h"

namespace splitcore::binding {

struct ExchangeApi;

// Views what `_arrays.lend` returns, and keeps that memory alive. It is destroyed with the GIL
// held.
class Loans {
 public:
  Loans() : Loans(kUsualCount) {}
  explicit Loans(size_t expected_count) { held_.reserve(expected_count); }

  // Of any dtype and rank.
  nb::dlpack::dltensor borrow(nb::handle exporter, std::string_view name);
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

  // From (loan, shape, strides), where Python vouches that the view lies within the loan.
  TensorView restrided(nb::handle loan, std::string_view name);

  // Whichever of the two keeps the memory alive.
  struct Held {
    nb::object exporter;
    nb::ndarray<nb::ro> array;
  };

  std::vector<Held> held_;
  // The last exporter's type, which `held_` keeps alive, and its table of functions or null.
  nb::handle last_type_;
  const ExchangeApi* last_api_ = nullptr;
};

nb::tuple to_tuple(const Dims& dims);

// Refuses all but the CPU and CUDA.
Device device_of(const nb::dlpack::dltensor& tensor, std::string_view name);

inline CudaStream as_stream(uintptr_t handle) {
  return reinterpret_cast<CudaStream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace splitcore::binding
