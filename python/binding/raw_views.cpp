#include "raw_views.h"

namespace splitcore::binding {
namespace {

// The first fields of NumPy's array object, which are the same in its 1.x and 2.x ABIs. They are
// read directly because neither the buffer protocol nor DLPack carries every dtype, and because
// using either takes longer than copying a narrow piece does.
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

// Returns the object as a NumPy array, or null if it is not one.
const NumPyArray* as_numpy(nb::handle object) {
  // The GIL guards `type`. It is not set by a static initialiser, whose lock could deadlock when
  // the import releases the GIL.
  static PyObject* type = nullptr;
  if (type == nullptr) type = nb::getattr(nb::module_::import_("numpy"), "ndarray").release().ptr();
  if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type)) == 0) return nullptr;
  return reinterpret_cast<const NumPyArray*>(object.ptr());
}

// Returns true if a PyTorch tensor is not lazily negated or conjugated, and needs no gradients.
// Such a tensor can be written without `TorchOutputs::check`.
bool is_plain_tensor(nb::handle tensor, nb::dlpack::dtype dtype) {
  static const nb::handle kIsNeg = PyUnicode_InternFromString("is_neg");
  static const nb::handle kIsConj = PyUnicode_InternFromString("is_conj");
  static const nb::handle kRequiresGrad = PyUnicode_InternFromString("requires_grad");
  const bool is_complex = dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
  return tensor.attr(kIsNeg)().is(Py_False) && nb::getattr(tensor, kRequiresGrad).is(Py_False) &&
         (!is_complex || tensor.attr(kIsConj)().is(Py_False));
}

// Returns true if a PyTorch tensor is a view into storage that has been freed. That storage has a
// null pointer, so the tensor's address equals its offset in bytes. Asking for the offset is slow,
// and is skipped for addresses higher than any offset can be, as most real addresses are.
bool views_freed_storage(nb::handle tensor, const MutableRawView& view) {
  constexpr uint64_t kMaxOffsetBytes = uint64_t{1} << 40;
  const auto address = reinterpret_cast<uintptr_t>(view.data);
  return address != 0 && address < kMaxOffsetBytes &&
         address == nb::cast<uint64_t>(tensor.attr("storage_offset")()) * view.element_bytes;
}

}  // namespace

std::span<const int64_t> RawViews::copy_dims(const auto* values, int count, int64_t factor) {
  if (count <= 0 || values == nullptr) return {};
  auto* const copy = std::pmr::polymorphic_allocator<int64_t>(&dims_).allocate(count);
  // Overflow is ignored. It can only affect the stride of an axis with at most one element, or of
  // an empty array, and such a stride is never used.
  for (int index = 0; index < count; ++index) {
    __builtin_mul_overflow(values[index], factor, &copy[index]);
  }
  return {copy, static_cast<size_t>(count)};
}

MutableRawView RawViews::view_of(const nb::dlpack::dltensor& tensor, const auto& name) {
  const bool on_cpu = tensor.device.device_type == nb::device::cpu::value;
  const Device device = on_cpu ? Device::kCpu : device_of(tensor, name());
  const int64_t bits = int64_t{tensor.dtype.bits} * tensor.dtype.lanes;
  if (bits % 8 != 0) {
    fail<TypeError>(name(), " has dtype ", dlpack_name(tensor.dtype), "; expected whole bytes");
  }
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, bits / 8,
          copy_dims(tensor.shape, tensor.ndim), copy_dims(tensor.strides, tensor.ndim, bits / 8),
          device};
}

// NOLINTNEXTLINE(*-member-init): `first_dims_` is raw memory.
RawViews::RawViews(nb::handle x) {
  if (const NumPyArray* const array = as_numpy(x)) {
    static const nb::handle kItemSize = PyUnicode_InternFromString("itemsize");
    numpy_dtype_ = nb::borrow(array->dtype);
    input_ = {array->data, nb::cast<int64_t>(numpy_dtype_.attr(kItemSize)),
              copy_dims(array->shape, array->rank), copy_dims(array->strides_bytes, array->rank)};
    return;
  }
  const nb::dlpack::dltensor tensor = views_.borrow(x, "x");
  const MutableRawView view = view_of(tensor, [] { return "x"; });
  dlpack_dtype_ = tensor.dtype;
  input_ = {view.data, view.element_bytes, view.shape, view.strides_bytes, view.device};
}

void RawViews::add_outputs(const nb::tuple& out, const TorchOutputs* torch) {
  outputs_.reserve(out.size());
  if (!numpy_dtype_.is_valid()) views_.reserve(out.size() + 1);
  for (const nb::handle piece : out) {
    outputs_.push_back(numpy_dtype_.is_valid() ? numpy_output(piece) : dlpack_output(piece, torch));
  }
}

MutableRawView RawViews::numpy_output(nb::handle piece) {
  const NumPyArray* const array = as_numpy(piece);
  if (array == nullptr) {
    fail<TypeError>(next_output_name(), " is a ", nb::inst_name(piece).c_str(),
                    "; expected a NumPy array, as x is");
  }
  if (array->dtype != numpy_dtype_.ptr() && !numpy_dtype_.equal(nb::handle(array->dtype))) {
    fail<TypeError>(next_output_name(), " has dtype ", nb::str(nb::handle(array->dtype)).c_str(),
                    "; expected ", nb::str(numpy_dtype_).c_str());
  }
  if ((array->flags & kNumPyWritable) == 0) {
    fail(next_output_name(), " is read-only; expected a writable array");
  }
  return {array->data, input_.element_bytes, copy_dims(array->shape, array->rank),
          copy_dims(array->strides_bytes, array->rank)};
}

MutableRawView RawViews::dlpack_output(nb::handle piece, const TorchOutputs* torch) {
  const auto name = [this] { return next_output_name(); };
  if (torch != nullptr) {
    auto* const tensor_type = reinterpret_cast<PyTypeObject*>(torch->tensor_type.ptr());
    if (PyObject_TypeCheck(piece.ptr(), tensor_type) == 0) {
      fail<TypeError>(name(), " is a ", nb::inst_name(piece).c_str(),
                      "; expected a tensor, as x is");
    }
    if (!is_plain_tensor(piece, dlpack_dtype_)) torch->check(piece, name().c_str());
  }
  const nb::dlpack::dltensor tensor = views_.borrow(piece, "an entry of out");
  if (tensor.dtype != dlpack_dtype_) {
    fail<TypeError>(name(), " has dtype ", dlpack_name(tensor.dtype), "; expected ",
                    dlpack_name(dlpack_dtype_));
  }
  const MutableRawView view = view_of(tensor, name);
  if (torch != nullptr && views_freed_storage(piece, view)) torch->check(piece, name().c_str());
  return view;
}

}  // namespace splitcore::binding
