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

TensorView Loans::view(nb::handle loan, std::string_view name) {
  // A dtype that DLPack cannot carry comes as (integer view, dtype name).
  const bool renamed = nb::isinstance<nb::tuple>(loan);
  nb::ndarray<nb::ro> array;
  if (!nb::try_cast(renamed ? nb::handle(loan[0]) : loan, array, /*convert=*/false)) {
    refuse<TypeError>(name, " does not export its memory; expected a dense array of numbers");
  }
  if (array.ndim() > Dims::kMaxRank) {
    refuse<Error>(name, " has ", std::to_string(array.ndim()), " axes; expected at most ",
                  std::to_string(Dims::kMaxRank));
  }
  const DType dtype = renamed ? dtype_named(nb::cast<std::string_view>(loan[1]), name)
                              : dtype_from_dlpack(array.dtype(), name);
  const int device = array.device_type();
  const bool on_cpu = device == nb::device::cpu::value || device == nb::device::cuda_host::value;
  const TensorView view(array.data(), dtype, Dims(std::span(array.shape_ptr(), array.ndim())),
                        Dims(std::span(array.stride_ptr(), array.ndim())),
                        on_cpu ? Device::kCpu : Device::kCuda);
  arrays_.push_back(std::move(array));
  return view;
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
