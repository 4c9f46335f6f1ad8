// Turns Python's arrays into the library's tensor views, without a copy.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "names.h"

namespace splitcore::binding {

// An array whose own library cannot export its dtype, such as bfloat16 in NumPy. It is passed as an
// integer view of the same memory, together with the name of the true dtype.
struct ArrayAs {
  nb::object integers;
  nb::str dtype;
};

// A quantised operand. Its fields are those of `splitcore.Quantized`.
struct Codes {
  nb::object data;
  nb::object scale;
  nb::object offset;  // Or None.
  Format format;
  BlockAxis block_axis;
  std::optional<int64_t> width;
};

struct ExchangeApi;

// Makes views of arrays, and keeps the arrays alive for as long as it lives. Destroying it needs
// the GIL.
//
// An array is an `ArrayAs`, or an "exporter": an object that supports DLPack or the buffer
// protocol. `name` is the argument's name, for error messages. The Python side has already checked
// that outputs are writable.
class BorrowedViews {
 public:
  // Returns DLPack's description of an exporter, which may have any dtype and any number of axes.
  nb::dlpack::dltensor borrow(nb::handle exporter, std::string_view name);

  // These two refuse a dtype that the library does not have, and more than `Dims::kMaxRank` axes.
  TensorView view(nb::handle array, std::string_view name) { return mutable_view(array, name); }
  MutableTensorView mutable_view(nb::handle array, std::string_view name);
  // These two also accept None, for which they return no view.
  std::optional<TensorView> optional_view(nb::handle array, std::string_view name);
  std::optional<MutableTensorView> optional_mutable_view(nb::handle array, std::string_view name);

  // These two accept an array or `Codes`.
  Operand operand(nb::handle operand, std::string_view name);
  MutableOperand mutable_operand(nb::handle operand, std::string_view name);

  void reserve(size_t arrays) { held_.reserve(arrays); }

 private:
  // A reference that keeps one array's memory alive. `exporter` is set if the array was viewed
  // through the exchange API, and `array` otherwise.
  struct Held {
    nb::object exporter;
    nb::ndarray<nb::ro> array;
  };

  std::vector<Held> held_;
  // The last exporter's type and its exchange API (or null), cached because a call's arrays usually
  // have one type. `held_` keeps the type alive.
  nb::handle last_type_;
  const ExchangeApi* last_api_ = nullptr;
};

// Allocates a call's results through Python, so that they have the array library and device of the
// array `like`. `allocate(like, shape, dtype)` is `ArrayKind.allocate` in
// python/splitcore/_arrays.py. It may instead be a `TorchTensors`, which is quicker.
class Results {
 public:
  struct Result {
    nb::object memory;  // The new array, to be returned to Python.
    MutableTensorView view;
  };

  Results(nb::handle allocate, nb::handle like, BorrowedViews& views)
      : allocate_(allocate), like_(like), views_(views) {}

  // Allocates one uninitialised result. If `dtype` is empty, the result has the dtype of `like`.
  Result make(const Dims& shape, std::optional<DType> dtype, std::string_view name) const;

 private:
  nb::handle allocate_;
  nb::handle like_;
  BorrowedViews& views_;
};

nb::tuple to_tuple(std::span<const int64_t> values);

// Returns the tensor's device. Throws for any device other than the CPU and a CUDA GPU.
Device device_of(const nb::dlpack::dltensor& tensor, std::string_view name);

// Converts DLPack's description of a tensor, which has at most `Dims::kMaxRank` axes.
MutableTensorView tensor_view_of(const nb::dlpack::dltensor& tensor, DType dtype,
                                 std::string_view name);

// Converts a stream handle from PyTorch, which is a `cudaStream_t` as an integer.
inline CudaStream as_stream(uintptr_t handle) {
  return reinterpret_cast<CudaStream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace splitcore::binding
