// Python's arrays as the library's tensor views, without a copy.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "names.h"

namespace splitcore::binding {

// An array whose dtype DLPack cannot carry: a view of it as integers, and its true dtype's name.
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

// Makes views of arrays, and keeps their memory alive until it is destroyed, which needs the GIL.
//
// An array is an exporter of DLPack or of the buffer protocol, or an `ArrayAs`. `name` is the
// argument's, for error messages. The Python side has already checked that outputs are writable.
class BorrowedViews {
 public:
  // Any dtype and any number of axes. It does not take an `ArrayAs`.
  nb::dlpack::dltensor borrow(nb::handle exporter, std::string_view name);

  TensorView view(nb::handle array, std::string_view name) { return mutable_view(array, name); }
  MutableTensorView mutable_view(nb::handle array, std::string_view name);
  // These two give no view for None.
  std::optional<TensorView> optional_view(nb::handle array, std::string_view name);
  std::optional<MutableTensorView> optional_mutable_view(nb::handle array, std::string_view name);

  // These two take an array or `Codes`.
  Operand operand(nb::handle operand, std::string_view name);
  MutableOperand mutable_operand(nb::handle operand, std::string_view name);

  void reserve(size_t arrays) { held_.reserve(arrays); }

 private:
  // Whichever of the two keeps an array's memory alive.
  struct Held {
    nb::object exporter;
    nb::ndarray<nb::ro> array;
  };

  std::vector<Held> held_;
  // The last exporter's type, which `held_` keeps alive, and its table of C functions or null.
  nb::handle last_type_;
  const ExchangeApi* last_api_ = nullptr;
};

// Makes a call's results by calling `allocate(like, shape, dtype)`, which is `ArrayKind.allocate`.
class Results {
 public:
  struct Result {
    nb::object memory;  // To be returned to Python.
    MutableTensorView view;
  };

  Results(nb::handle allocate, nb::handle like, BorrowedViews& views)
      : allocate_(allocate), like_(like), views_(views) {}

  // Without a dtype, the result has that of `like`.
  Result make(const Dims& shape, std::optional<DType> dtype, std::string_view name) const;

 private:
  nb::handle allocate_;
  nb::handle like_;
  BorrowedViews& views_;
};

nb::tuple to_tuple(std::span<const int64_t> values);

// Refuses every device but the CPU and CUDA.
Device device_of(const nb::dlpack::dltensor& tensor, std::string_view name);

inline CudaStream as_stream(uintptr_t handle) {
  return reinterpret_cast<CudaStream>(handle);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace splitcore::binding
