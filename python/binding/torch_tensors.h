#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <span>

#include "names.h"

namespace splitcore::binding {

struct ExchangeApi;

inline bool is_complex(nb::dlpack::dtype dtype) {
  return dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
}

// Returns true if a PyTorch tensor needs no gradients, and is not lazily negated or conjugated.
bool has_plain_flags(nb::handle tensor, bool is_complex);
// Returns true if the storage of a PyTorch tensor is not null, as it is once it has been freed.
bool has_storage(nb::handle tensor, const nb::dlpack::dltensor& view);

// Shortcuts for PyTorch's tensors, because checking and allocating them in Python takes longer than
// a small call's arithmetic.
//
// A tensor is "plain" if _tensor_checks.py would accept it unchanged. The tests here recognise only
// the usual plain tensors, and never refuse one: any other goes through the full checks in Python.
// They ask PyTorch's Python interface, because DLPack does not carry all of a tensor's state.
class TorchTensors {
 public:
  // `check_output` and `allocate` are `borrow_output` and `TorchKind.allocate` of _arrays.py.
  TorchTensors(nb::handle torch, nb::object check_output, nb::object allocate);

  // True if no tracer, dispatch mode or forward-mode autograd is active.
  bool is_eager() const;
  // Returns the view of a plain `torch.Tensor` of real numbers. Returns nothing for any other
  // object, and if this version of PyTorch lacks DLPack's exchange API. It does not test
  // `is_eager`.
  std::optional<nb::dlpack::dltensor> view_if_plain(nb::handle tensor) const;

  // These test for `torch.Tensor`, with and without its subclasses.
  bool is_tensor(nb::handle object) const;
  bool has_plain_type(nb::handle object) const { return object.type().is(tensor_type_); }

  // Raises Python's error if the tensor cannot be written.
  void check_output(nb::handle tensor, const std::string& name) const;
  // Marks tensors as modified, so that autograd notices if it had saved their contents.
  void mark_modified(const nb::tuple& tensors) const;

  // Returns a new contiguous tensor with the dtype and device of `like`.
  nb::object allocate(nb::handle like, std::span<const int64_t> shape) const;
  // Python's `allocate`, which can also give the tensor another dtype.
  nb::handle allocator() const { return allocate_; }

 private:
  nb::object tensor_type_;
  const ExchangeApi* exchange_api_;  // Or null.
  nb::object dispatch_module_;
  nb::object forward_ad_module_;
  nb::object count_dispatch_modes_;
  nb::object is_jit_tracing_;
  nb::object increment_versions_;
  nb::object check_output_;
  nb::object allocate_;
};

}  // namespace splitcore::binding
