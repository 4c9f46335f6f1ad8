#include "arguments.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>

namespace splitcore::binding {
namespace {

using Code = nb::dlpack::dtype_code;

struct KnownDType {
  DType dtype;
  std::string_view name;
  Code code;
  uint8_t bits;
};

constexpr std::array<KnownDType, 5> kDTypes = {{
    {DType::kFloat32, "float32", Code::Float, 32},
    {DType::kBFloat16, "bfloat16", Code::Bfloat, 16},
    {DType::kFloat16, "float16", Code::Float, 16},
    {DType::kFloat64, "float64", Code::Float, 64},
    {DType::kBool, "bool", Code::Bool, 8},
}};

template <class Exception, class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::string message;
  (message.append(parts), ...);
  throw Exception(message);
}

DType dtype_from_dlpack(nb::dlpack::dtype dtype, std::string_view name) {
  const auto code = static_cast<Code>(dtype.code);
  for (const KnownDType& known : kDTypes) {
    if (known.code == code && known.bits == dtype.bits && dtype.lanes == 1) return known.dtype;
  }
  constexpr std::array<std::string_view, 6> kKinds = {"int",    "uint",   "float",
                                                      "opaque", "bfloat", "complex"};
  const std::string_view kind = dtype.code < kKinds.size() ? kKinds[dtype.code] : "float";
  return dtype_named(std::string(kind) + std::to_string(dtype.bits), name);
}

// The start of DLPack 1.x's table of C functions. It views a PyTorch tensor in a quarter of the
// time that a capsule takes.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* previous_api;
  std::array<void (*)(), 3> owning_functions;
  int (*view)(void* object, nb::dlpack::dltensor* tensor);
};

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

}  // namespace

DType dtype_named(std::string_view text, std::string_view name) {
  for (const KnownDType& known : kDTypes) {
    if (known.name == text) return known.dtype;
  }
  refuse<TypeError>(name, " has dtype ", text,
                    "; expected float32, float16 or bfloat16 (for a mask, bool)");
}

std::string_view name_of(DType dtype) {
  return std::ranges::find(kDTypes, dtype, &KnownDType::dtype)->name;
}

nb::dlpack::dtype dlpack_dtype(DType dtype) {
  const KnownDType& known = *std::ranges::find(kDTypes, dtype, &KnownDType::dtype);
  return {static_cast<uint8_t>(known.code), known.bits, 1};
}

Layout layout_named(nb::handle text) {
  std::string_view name;
  if (nb::try_cast(text, name)) {
    if (name == "bhsd") return Layout::kBhsd;
    if (name == "bshd") return Layout::kBshd;
    if (name == "thd") return Layout::kThd;
  }
  refuse<Error>("layout is ", nb::repr(text).c_str(), "; expected 'bhsd', 'bshd' or 'thd'");
}

nb::dlpack::dltensor Loans::borrow(nb::handle exporter, std::string_view name) {
  nb::dlpack::dltensor tensor;
  if (const ExchangeApi* api = exchange_api_of(exporter)) {
    if (api->view(exporter.ptr(), &tensor) != 0) {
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
  const nb::dlpack::dltensor tensor = borrow(renamed ? nb::handle(loan[0]) : loan, name);
  if (tensor.ndim > Dims::kMaxRank) {
    refuse<Error>(name, " has ", std::to_string(tensor.ndim), " axes; expected at most ",
                  std::to_string(Dims::kMaxRank));
  }
  const DType dtype = renamed ? dtype_named(nb::cast<std::string_view>(loan[1]), name)
                              : dtype_from_dlpack(tensor.dtype, name);
  const int device = tensor.device.device_type;
  const bool on_cpu = device == nb::device::cpu::value || device == nb::device::cuda_host::value;
  return {static_cast<const std::byte*>(tensor.data) + tensor.byte_offset, dtype,
          Dims(std::span(tensor.shape, tensor.ndim)), Dims(std::span(tensor.strides, tensor.ndim)),
          on_cpu ? Device::kCpu : Device::kCuda};
}

// `_arrays.lend_output` has checked that the memory is writable.
MutableTensorView Loans::mutable_view(nb::handle loan, std::string_view name) {
  const TensorView tensor = view(loan, name);
  return {const_cast<void*>(tensor.data), tensor.dtype, tensor.shape, tensor.strides, tensor.device};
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
    if (const nb::object value = fields[key]; !value.is_none()) field = nb::cast<PerSequence>(value);
  };
  read("left", mask.left);
  read("right", mask.right);
  read("offset", mask.offset);
  read("prefix", mask.prefix);
  if (nb::cast<bool>(fields["top_left"])) mask.align = Align::kTopLeft;
  if (const nb::object keep = fields["keep"]; !keep.is_none()) mask.keep = view(keep, "mask.keep");
  return mask;
}

}  // namespace splitcore::binding
