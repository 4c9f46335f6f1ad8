#include "arguments.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>

namespace splitcore::binding {

// The start of DLPack 1.x's table of C functions. It views a PyTorch tensor in a quarter of the
// time that a capsule takes.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* previous_api;
  std::array<void (*)(), 3> owning_functions;
  int (*view)(void* object, nb::dlpack::dltensor* tensor);
};

namespace {

// Null if there is no such table.
const ExchangeApi* exchange_api_of(nb::handle exporter) {
  // A failed lookup is slow, and NumPy's arrays would fail it.
  if (PyObject_CheckBuffer(exporter.ptr()) != 0) return nullptr;
  static const nb::handle kName = nb::str("__dlpack_c_exchange_api__").release();
  const nb::object capsule = nb::getattr(exporter.type(), kName, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(capsule).data());
  return api->major_version == 1 && api->view != nullptr ? api : nullptr;
}

[[noreturn]] void refuse_export(std::string_view name) {
  refuse<TypeError>(name, " does not export its memory; expected a dense array of numbers");
}

// `_arrays.lend_output` has checked that the memory is writable.
MutableTensorView as_mutable(const TensorView& tensor) {
  return {const_cast<void*>(tensor.data), tensor.dtype, tensor.shape, tensor.strides,
          tensor.device};
}

}  // namespace

nb::tuple to_tuple(const Dims& dims) {
  auto sizes = nb::steal<nb::tuple>(PyTuple_New(dims.rank()));
  if (!sizes.is_valid()) throw nb::python_error();
  for (int axis = 0; axis < dims.rank(); ++axis) {
    PyTuple_SetItem(sizes.ptr(), axis, nb::int_(dims[axis]).release().ptr());
  }
  return sizes;
}

Device device_of(const nb::dlpack::dltensor& tensor, std::string_view name) {
  const int type = tensor.device.device_type;
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::kCpu;
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value)
    return Device::kCuda;
  refuse<Error>(name, " is on a device of DLPack type ", std::to_string(type),
                "; expected the CPU or an NVIDIA GPU");
}

nb::dlpack::dltensor Loans::borrow(nb::handle exporter, std::string_view name) {
  nb::dlpack::dltensor tensor;
  if (!exporter.type().is(last_type_)) {
    last_type_ = exporter.type();
    last_api_ = exchange_api_of(exporter);
  }
  if (last_api_ != nullptr) {
    if (last_api_->view(exporter.ptr(), &tensor) != 0) {
      PyErr_Clear();
      refuse_export(name);
    }
    held_.push_back({nb::borrow(exporter), {}});
    return tensor;
  }
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(exporter, array, /*convert=*/false)) refuse_export(name);
  tensor = {.data = const_cast<void*>(array.data()),
            .device = {array.device_type(), array.device_id()},
            .ndim = static_cast<int32_t>(array.ndim()),
            .dtype = array.dtype(),
            .shape = const_cast<int64_t*>(array.shape_ptr()),
            .strides = const_cast<int64_t*>(array.stride_ptr())};
  held_.push_back({{}, std::move(array)});
  return tensor;
}

TensorView Loans::view(nb::handle loan, std::string_view name) {
  // A dtype that DLPack cannot carry comes as (integer view, dtype name).
  const bool renamed = nb::isinstance<nb::tuple>(loan);
  if (renamed && nb::len(loan) == 3) return restrided(loan, name);
  const nb::dlpack::dltensor tensor = borrow(renamed ? nb::handle(loan[0]) : loan, name);
  if (tensor.ndim > Dims::kMaxRank) {
    refuse<Error>(name, " has ", std::to_string(tensor.ndim), " axes; expected at most ",
                  std::to_string(Dims::kMaxRank));
  }
  const DType dtype = renamed ? dtype_named(nb::cast<std::string_view>(loan[1]), name)
                              : dtype_from_dlpack(tensor.dtype, name);
  return {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset, dtype,
          Dims(std::span(tensor.shape, tensor.ndim)), Dims(std::span(tensor.strides, tensor.ndim)),
          device_of(tensor, name)};
}

TensorView Loans::restrided(nb::handle loan, std::string_view name) {
  TensorView tensor = view(loan[0], name);
  tensor.shape = Dims(nb::cast<std::vector<int64_t>>(loan[1]));
  tensor.strides = Dims(nb::cast<std::vector<int64_t>>(loan[2]));
  return tensor;
}

MutableTensorView Loans::mutable_view(nb::handle loan, std::string_view name) {
  return as_mutable(view(loan, name));
}

std::optional<TensorView> Loans::optional_view(nb::handle loan, std::string_view name) {
  if (loan.is_none()) return std::nullopt;
  return view(loan, name);
}

Operand Loans::operand(nb::handle loan, std::string_view name) {
  if (!nb::isinstance<nb::dict>(loan)) return view(loan, name);
  return mutable_operand(loan, name);
}

MutableOperand Loans::mutable_operand(nb::handle loan, std::string_view name) {
  if (!nb::isinstance<nb::dict>(loan)) return mutable_view(loan, name);
  MutableQuantization quantization{.format = format_named(loan["format"], "format"),
                                   .scale = mutable_view(loan["scale"], "scale"),
                                   .block_axis = block_axis_named(loan["block_axis"]),
                                   .width = nb::cast<std::optional<int64_t>>(loan["width"])};
  if (const auto offset = optional_view(loan["offset"], "offset")) {
    quantization.offset = as_mutable(*offset);
  }
  return {mutable_view(loan["data"], name), quantization};
}

Outputs Loans::outputs(nb::handle out, nb::handle lse) {
  Outputs outputs{mutable_view(out, "out")};
  if (!lse.is_none()) outputs.lse = mutable_view(lse, "lse");
  return outputs;
}

Mask Loans::mask(nb::handle fields) {
  Mask mask;
  if (fields.is_none()) return mask;
  const auto read = [&](const char* key, PerSequence& field) {
    if (const nb::object value = fields[key]; !value.is_none())
      field = nb::cast<PerSequence>(value);
  };
  read("left", mask.left);
  read("right", mask.right);
  read("offset", mask.offset);
  read("prefix", mask.prefix);
  if (nb::cast<bool>(fields["top_left"])) mask.align = Align::kTopLeft;
  mask.tree = optional_view(fields["tree"], "mask.tree");
  mask.keep = optional_view(fields["keep"], "mask.keep");
  return mask;
}

}  // namespace splitcore::binding
