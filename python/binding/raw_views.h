// Turns Python arrays of any dtype and any number of axes into the raw views that `split` takes.
#pragma once

#include <array>
#include <memory_resource>

#include "borrowed_views.h"
#include "torch_tensors.h"

namespace splitcore::binding {

// Views of a split's input and outputs. Shapes and strides are copied, because another thread may
// change them in the array itself. The caller keeps the arrays alive.
class RawViews {
 public:
  // `x` is a NumPy array or an exporter of DLPack.
  explicit RawViews(nb::handle x);
  // The same for an exporter whose view the caller has already.
  explicit RawViews(const nb::dlpack::dltensor& x);

  // Checks and views the outputs, which must have x's array library and dtype. `torch` is null
  // unless they are PyTorch tensors that have yet to be checked.
  void add_outputs(const nb::tuple& out, const TorchTensors* torch);

  const RawView& input() const { return input_; }
  std::span<const MutableRawView> outputs() const { return outputs_; }

 private:
  void set_dlpack_input(const nb::dlpack::dltensor& x);
  MutableRawView numpy_output(nb::handle piece);
  MutableRawView dlpack_output(nb::handle piece, const TorchTensors* torch);
  // Converts DLPack's description to a raw view. `name()` returns the argument's name. It is called
  // only when needed, because building a name takes longer than copying a narrow piece does.
  MutableRawView view_of(const nb::dlpack::dltensor& tensor, const auto& name);
  // Copies a shape or strides into `dims_`, with each value multiplied by `factor`.
  std::span<const int64_t> copy_dims(const auto* values, int count, int64_t factor = 1);
  std::string next_output_name() const { return entry_name("out", outputs_.size()); }

  // Memory for the copied shapes and strides. `dims_` allocates only once `first_dims_` is full.
  std::array<int64_t, 64> first_dims_;
  std::pmr::monotonic_buffer_resource dims_{first_dims_.data(), sizeof first_dims_};
  BorrowedViews views_;
  nb::object numpy_dtype_;          // x's dtype, if x is a NumPy array.
  nb::dlpack::dtype dlpack_dtype_;  // x's dtype otherwise.
  RawView input_;
  std::vector<MutableRawView> outputs_;
};

}  // namespace splitcore::binding
