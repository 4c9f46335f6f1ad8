#include "torch_tensors.h"

#include <array>

#include "bindings.h"
#include "borrowed_views.h"
#include "exchange_api.h"

namespace splitcore::binding {
namespace {

using namespace nb::literals;

bool are_plain(const TorchTensors& torch, nb::handle q, nb::handle k, nb::handle v) {
  return torch.is_eager() && torch.view_if_plain(q) && torch.view_if_plain(k) &&
         torch.view_if_plain(v);
}

}  // namespace

bool has_plain_flags(nb::handle tensor, bool is_complex) {
  static const nb::handle kIsNeg = PyUnicode_InternFromString("is_neg");
  static const nb::handle kIsConj = PyUnicode_InternFromString("is_conj");
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  return tensor.attr(kIsNeg)().is(Py_False) && nb::getattr(tensor, kRequiresGrad).is(Py_False) &&
         (!is_complex || tensor.attr(kIsConj)().is(Py_False));
}

// With null storage, a tensor's address equals its offset in bytes. Asking for the offset is slow,
// and is skipped for addresses higher than any offset can be, as most real addresses are.
bool has_storage(nb::handle tensor, const nb::dlpack::dltensor& view) {
  static const nb::handle kStorageOffset = PyUnicode_InternFromString("storage_offset");
  constexpr uint64_t kMaxOffsetBytes = uint64_t{1} << 40;
  const uint64_t address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  const uint64_t element_bytes = view.dtype.bits * view.dtype.lanes / 8;
  return address >= kMaxOffsetBytes ||
         address != nb::cast<uint64_t>(tensor.attr(kStorageOffset)()) * element_bytes;
}

TorchTensors::TorchTensors(nb::handle torch, nb::object check_output, nb::object allocate)
    : tensor_type_(torch.attr("Tensor")),
      exchange_api_(exchange_api_of(tensor_type_)),
      dispatch_module_(torch.attr("utils").attr("_python_dispatch")),
      forward_ad_module_(torch.attr("autograd").attr("forward_ad")),
      count_dispatch_modes_(torch.attr("_C").attr("_len_torch_dispatch_stack")),
      is_jit_tracing_(torch.attr("_C").attr("_is_tracing")),
      increment_versions_(torch.attr("_C").attr("_increment_version")),
      check_output_(std::move(check_output)),
      allocate_(std::move(allocate)) {}

bool TorchTensors::is_eager() const {
  static const nb::handle kInMode = PyUnicode_InternFromString("_is_in_torch_dispatch_mode");
  static const nb::handle kLevel = PyUnicode_InternFromString("_current_level");
  return nb::getattr(dispatch_module_, kInMode).is(Py_False) &&
         nb::cast<int>(count_dispatch_modes_()) == 0 && is_jit_tracing_().is(Py_False) &&
         nb::cast<int>(nb::getattr(forward_ad_module_, kLevel)) < 0;
}

std::optional<nb::dlpack::dltensor> TorchTensors::view_if_plain(nb::handle tensor) const {
  if (exchange_api_ == nullptr || !has_plain_type(tensor)) return std::nullopt;
  // Read the flags first. That releases the GIL, and another thread could then invalidate a view.
  if (!has_plain_flags(tensor, /*is_complex=*/false)) return std::nullopt;
  const std::optional<nb::dlpack::dltensor> view = exchange_api_->try_view(tensor);
  return view && !is_complex(view->dtype) && has_storage(tensor, *view) ? view : std::nullopt;
}

bool TorchTensors::is_tensor(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type_.ptr())) != 0;
}

void TorchTensors::check_output(nb::handle tensor, const std::string& name) const {
  check_output_(tensor, name.c_str());
}

void TorchTensors::mark_modified(const nb::tuple& tensors) const { increment_versions_(tensors); }

nb::object TorchTensors::allocate(nb::handle like, std::span<const int64_t> shape) const {
  static const nb::handle kNewEmpty = PyUnicode_InternFromString("new_empty");
  // A tensor of this size does not want huge pages, whatever its dtype. Larger ones go to Python.
  constexpr double kSmallElements = 1 << 16;
  double elements = 1;
  for (const int64_t size : shape) elements *= static_cast<double>(size);
  if (shape.empty() || shape.size() > Dims::kMaxRank || elements > kSmallElements) {
    return allocate_(like, to_tuple(shape), nb::none())[0];
  }
  // PyTorch parses sizes fastest when they are separate arguments.
  std::array<nb::object, Dims::kMaxRank> sizes;
  std::array<PyObject*, 1 + Dims::kMaxRank> arguments{like.ptr()};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    sizes[axis] = nb::int_(shape[axis]);
    arguments[1 + axis] = sizes[axis].ptr();
  }
  PyObject* const tensor =
      PyObject_VectorcallMethod(kNewEmpty.ptr(), arguments.data(), 1 + shape.size(), nullptr);
  if (tensor == nullptr) throw nb::python_error();
  return nb::steal(tensor);
}

void bind_torch_tensors(nb::module_& module) {
  nb::class_<TorchTensors>(module, "TorchTensors")
      .def(nb::init<nb::handle, nb::object, nb::object>(), "torch"_a, "check_output"_a,
           "allocate"_a)
      .def("are_plain", &are_plain, "q"_a.none(), "k"_a.none(), "v"_a.none());
}

}  // namespace splitcore::binding
