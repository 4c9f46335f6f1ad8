// Arrays of any dtype and any number of axes, as the views that `split` takes.
#pragma once

#include <array>
#include <memory_resource>

#include "borrowed_views.h"

namespace splitcore::binding {

// What is needed to check PyTorch tensors as outputs, since DLPack does not carry all their state.
struct TorchOutputs {
  nb::object tensor_type;
  // check(tensor, name) raises the error for a tensor that cannot be written, and otherwise
  // returns. It is slow beside the copy of a narrow piece, so plain tensors skip it.
  nb::object check;
};

// Views of a split's input and outputs. Shapes and strides are copied, because another thread may
// change an array's own. The caller keeps the arrays alive.
class RawViews {
 public:
  // `x` is a NumPy array or an exporter of DLPack.
  explicit RawViews(nb::handle x);

  // The outputs must be of x's kind and dtype. `torch` is null unless they need its checks.
  void add_outputs(const nb::tuple& out, const TorchOutputs* torch);

  const RawView& input() const { return input_; }
  std::span<const MutableRawView> outputs() const { return outputs_; }

 private:
  MutableRawView numpy_output(nb::handle piece);
  MutableRawView dlpack_output(nb::handle piece, const TorchOutputs* torch);
  // `name()` gives the argument's name, which takes longer to make than a narrow piece to copy.
  MutableRawView view_of(const nb::dlpack::dltensor& tensor, const auto& name);
  // Copies values, each times `factor`.
  std::span<const int64_t> keep(const auto* values, int count, int64_t factor = 1);
  std::string next_output_name() const { return entry_name("out", outputs_.size()); }

  std::array<int64_t, 64> first_dims_;
  std::pmr::monotonic_buffer_resource dims_{first_dims_.data(), sizeof first_dims_};
  BorrowedViews views_;
  nb::object numpy_dtype_;  // Of x, if that is a NumPy array.
  nb::dlpack::dtype dlpack_dtype_;
  RawView input_;
  std::vector<MutableRawView> outputs_;
};

}  // namespace splitcore::binding
