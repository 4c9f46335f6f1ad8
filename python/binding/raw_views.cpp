#include "raw_views.h"

namespace splitcore::binding {
namespace {

// The start of NumPy's array object, which is the same in its 1.x and 2.x ABIs. Neither the buffer
// protocol nor DLPack carries every dtype, and both take longer than a narrow piece's copy.
struct NumPyArray {
  PyObject object;
  char* data;
  int rank;
  const Py_ssize_t* shape;
  const Py_ssize_t* strides_bytes;
  PyObject* base;
  PyObject* dtype;
  int flags;
};

constexpr int kNumPyWritable = 0x400;

// Null for any other object.
const NumPyArray* as_numpy(nb::handle object) {
  static PyObject* type = nullptr;  // Guarded by the GIL, which an import may release.
  if (type == nullptr) type = nb::getattr(nb::module_::import_("numpy"), "ndarray").release().ptr();
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type)) == 0) return nullptr;
  return reinterpret_cast<const NumPyArray*>(object.ptr());
}

std::string output_name(size_t index) { return "out[" + std::to_string(index) + "]"; }

void check_torch_output(nb::handle piece, TorchRules torch, nb::dlpack::dtype dtype,
                        const auto& name) {
  static const nb::handle kIsNeg = PyUnicode_InternFromString("is_neg");
  static const nb::handle kIsConj = PyUnicode_InternFromString("is_conj");
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  if (PyObject_TypeCheck(piece.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor_type.ptr())) ==
      0) {
    refuse<TypeError>(name(), " is a ", nb::inst_name(piece).c_str(),
                      "; expected a tensor, as x is");
  }
  if (piece.attr(kIsNeg)().is(Py_True)) {
    refuse<Error>(name(), " is a lazily negated view; expected a plain tensor");
  }
  const bool complex = dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
  if (complex && piece.attr(kIsConj)().is(Py_True)) {
    refuse<Error>(name(), " is a lazily conjugated view; expected a plain tensor");
  }
  if (torch.grad_enabled && nb::getattr(piece, kRequiresGrad).is(Py_True)) {
    refuse<Error>(name(),
                  " requires gradients, which splitcore does not compute; expected a "
                  "detached tensor, or a call under torch.no_grad()");
  }
}

// A view of freed storage has its offset for an address. No offset is as high as most addresses.
bool views_freed_storage(nb::handle tensor, const MutableRawView& view) {
  constexpr uint64_t kMaxOffsetBytes = uint64_t{1} << 40;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  return address != 0 && address < kMaxOffsetBytes &&
         address == nb::cast<uint64_t>(tensor.attr("storage_offset")()) * view.element_bytes;
}

}  // namespace

std::span<const int64_t> RawViews::keep(const auto* values, int count, int64_t factor) {
  if (count <= 0 || values == nullptr) return {};
  auto* const copy = std::pmr::polymorphic_allocator<int64_t>(&dims_).allocate(count);
  // Only the stride of an axis that is never stepped along can wrap.
  for (int index = 0; index < count; ++index) {
    __builtin_mul_overflow(values[index], factor, &copy[index]);
  }
  return {copy, static_cast<size_t>(count)};
}

MutableRawView RawViews::view_of(const nb::dlpack::dltensor& tensor, const auto& name) {
  // A name takes longer to make than a narrow piece does to copy.
  const bool on_cpu = tensor.device.device_type == nb::device::cpu::value;
  const Device device = on_cpu ? Device::kCpu : device_of(tensor, name());
  const int64_t bits = int64_t{tensor.dtype.bits} * tensor.dtype.lanes;
  if (bits % 8 != 0) {
    refuse<TypeError>(name(), " has dtype ", dlpack_name(tensor.dtype), "; expected whole bytes");
  }
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, bits / 8,
          keep(tensor.shape, tensor.ndim), keep(tensor.strides, tensor.ndim, bits / 8), device};
}

RawViews::RawViews(nb::handle x, int64_t element_bytes, const nb::tuple& out) : loans_(0) {
  outputs_.reserve(out.size());
  const auto view = [&](const NumPyArray& array) {
    return MutableRawView{array.data, element_bytes, keep(array.shape, array.rank),
                          keep(array.strides_bytes, array.rank)};
  };
  const NumPyArray* const input = as_numpy(x);
  if (input == nullptr)
    refuse<TypeError>("x is a ", nb::inst_name(x).c_str(), "; expected an array");
  const MutableRawView source = view(*input);
  input_ = {source.data, element_bytes, source.shape, source.strides_bytes};
  const nb::object dtype = nb::borrow(input->dtype);
  for (const nb::handle piece : out) {
    const auto name = [&] { return output_name(outputs_.size()); };
    const NumPyArray* const array = as_numpy(piece);
    if (array == nullptr) {
      refuse<TypeError>(name(), " is a ", nb::inst_name(piece).c_str(),
                        "; expected a NumPy array, as x is");
    }
    if (array->dtype != dtype.ptr() && !dtype.equal(nb::handle(array->dtype))) {
      refuse<TypeError>(name(), " has dtype ", nb::str(nb::handle(array->dtype)).c_str(),
                        "; expected ", nb::str(dtype).c_str());
    }
    if ((array->flags & kNumPyWritable) == 0) {
      refuse<Error>(name(), " is read-only; expected a writable array");
    }
    outputs_.push_back(view(*array));
  }
}

RawViews::RawViews(nb::handle x, const nb::tuple& out, const std::optional<TorchRules>& torch)
    : loans_(out.size() + 1) {
  outputs_.reserve(out.size());
  const nb::dlpack::dltensor input = loans_.borrow(x, "x");
  const MutableRawView source = view_of(input, [] { return "x"; });
  input_ = {source.data, source.element_bytes, source.shape, source.strides_bytes, source.device};
  for (const nb::handle piece : out) {
    const auto name = [&] { return output_name(outputs_.size()); };
    if (torch) check_torch_output(piece, *torch, input.dtype, name);
    const nb::dlpack::dltensor tensor = loans_.borrow(piece, "an entry of out");
    if (tensor.dtype != input.dtype) {
      refuse<TypeError>(name(), " has dtype ", dlpack_name(tensor.dtype), "; expected ",
                        dlpack_name(input.dtype));
    }
    MutableRawView view = view_of(tensor, name);
    if (torch && views_freed_storage(piece, view)) view.data = nullptr;
    outputs_.push_back(view);
  }
}

}  // namespace splitcore::binding
