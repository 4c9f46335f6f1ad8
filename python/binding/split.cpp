#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "native_call.h"
#include "raw_views.h"

namespace splitcore::binding {
namespace {

// Plain integers are read here, since there may be thousands; `_numbers` judges the rest.
int64_t integer(nb::handle value, const char* name) {
  if (int64_t number = 0; PyLong_CheckExact(value.ptr()) && nb::try_cast(value, number)) {
    return number;
  }
  return nb::cast<int64_t>(nb::module_::import_("splitcore._numbers").attr("integer")(value, name));
}

std::vector<int64_t> integers(const nb::tuple& values, const char* entry_name) {
  std::vector<int64_t> numbers;
  numbers.reserve(values.size());
  for (const nb::handle value : values) numbers.push_back(integer(value, entry_name));
  return numbers;
}

std::optional<int64_t> optional_integer(nb::handle value, const char* name) {
  if (value.is_none()) return std::nullopt;
  return integer(value, name);
}

SplitPlan make_plan(const nb::tuple& shape, int64_t element_bytes, const nb::tuple& sizes,
                    nb::handle pieces, nb::handle axis, nb::handle workers) {
  const ShortCall native;
  return {integers(shape, "an entry of shape"),
          element_bytes,
          {integers(sizes, "an entry of sizes"), optional_integer(pieces, "pieces"),
           integer(axis, "axis")},
          optional_integer(workers, "workers")};
}

// Such a split runs on the calling thread, and is too short for releasing the GIL to pay.
bool is_tiny(const RawView& x) {
  constexpr double kTinyBytes = 16 << 10;
  auto bytes = static_cast<double>(x.element_bytes);
  for (const int64_t size : x.shape) bytes *= static_cast<double>(size);
  return x.device == Device::kCpu && bytes <= kTinyBytes;
}

void run(const SplitPlan& plan, const RawViews& views, uintptr_t stream = 0) {
  std::optional<NativeCall> native;
  if (!is_tiny(views.input())) native.emplace();
  plan.run(views.input(), views.outputs(), nullptr, as_stream(stream));
}

nb::list piece_shapes(const SplitPlan& plan, const nb::tuple& shape) {
  nb::list dims(shape);
  nb::list shapes;
  for (const int64_t size : plan.sizes()) {
    dims[plan.axis()] = size;
    shapes.append(nb::tuple(dims));
  }
  return shapes;
}

// The shape, the element size and the dtype's name.
nb::tuple describe_dlpack(nb::handle x) {
  Loans loans;
  const nb::dlpack::dltensor tensor = loans.borrow(x, "x");
  const std::vector<int64_t> shape(tensor.shape, tensor.shape + tensor.ndim);
  return nb::make_tuple(nb::tuple(nb::cast(shape)), tensor.dtype.bits * tensor.dtype.lanes / 8,
                        dlpack_name(tensor.dtype));
}

// Contiguous bytes as a DLPack exporter of `like`'s dtype.
auto export_like(const nb::ndarray<uint8_t, nb::c_contig>& bytes, const std::vector<size_t>& shape,
                 nb::handle like) {
  return nb::ndarray<nb::array_api>(bytes.data(), shape.size(), shape.data(), nb::cast(bytes),
                                    nullptr, Loans().borrow(like, "x").dtype,
                                    nb::device::cpu::value);
}

}  // namespace

void bind_split(nb::module_& module) {
  nb::class_<SplitPlan>(module, "SplitPlan")
      .def("run_numpy", [](const SplitPlan& plan, nb::handle x, int64_t element_bytes,
                           const nb::tuple& out) { run(plan, RawViews(x, element_bytes, out)); })
      .def("run_dlpack",
           [](const SplitPlan& plan, nb::handle x, const nb::tuple& out, uintptr_t stream) {
             run(plan, RawViews(x, out, std::nullopt), stream);
           })
      .def("run_torch",
           [](const SplitPlan& plan, nb::handle x, const nb::tuple& out, nb::handle tensor_type,
              bool grad_enabled, uintptr_t stream) {
             run(plan, RawViews(x, out, TorchRules{tensor_type, grad_enabled}), stream);
           })
      .def("piece_shapes", &piece_shapes)
      .def("to_string", &SplitPlan::to_string);
  module.def("plan_split", &make_plan, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none(), nb::arg().none());
  module.def("describe_dlpack", &describe_dlpack);
  module.def("export_like", &export_like);
}

}  // namespace splitcore::binding
