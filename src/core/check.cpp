#include "core/check.h"

#include <algorithm>
#include <cmath>

#include "core/dtype.h"

namespace splitcore {
namespace {

// The limit on a tensor's element count, and on the sum of size * |stride| over its axes. No memory
// is that large, yet a few byte offsets within the limit can be added without overflowing 64 bits.
constexpr double kMaxExtent = 0x1p56;

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << traits(dtype).name; }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return stream << (device == Device::kCpu ? "the CPU" : "a GPU");
}

std::ostream& operator<<(std::ostream& stream, Layout layout) {
  if (layout == Layout::kThd) return stream << "thd";
  return stream << (layout == Layout::kBhsd ? "bhsd" : "bshd");
}

std::ostream& operator<<(std::ostream& stream, Format format) { return stream << name_of(format); }

std::string_view name_of(std::optional<Format> format) {
  constexpr std::array kNames = {"int8", "int4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4"};
  return format ? kNames.at(static_cast<size_t>(*format)) : "none";
}

std::ostream& operator<<(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int axis = 0; axis < dims.rank(); ++axis) stream << (axis > 0 ? ", " : "") << dims[axis];
  return stream << ']';
}

void check_between(const Name& name, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest) {
    fail(name, " is ", value, "; expected ", lowest, " to ", highest);
  }
}

void check_dtype(const Name& name, DType dtype, DTypes allowed) {
  if (std::ranges::find(allowed, dtype) != allowed.end()) return;
  std::ostringstream choices;
  for (const DType* choice = allowed.begin(); choice != allowed.end(); ++choice) {
    // `allowed` may repeat a dtype; list each once.
    if (std::find(allowed.begin(), choice, *choice) != choice) continue;
    choices << (choice == allowed.begin() ? "" : " or ") << *choice;
  }
  fail<TypeError>(name, " has dtype ", dtype, "; expected ", choices.str());
}

void check_shape(const Name& name, const Dims& shape, const Dims& expected) {
  if (shape != expected) fail(name, " has shape ", shape, "; expected ", expected);
}

void check_tensor(const Name& name, const TensorView& tensor, DTypes allowed) {
  check_dtype(name, tensor.dtype, allowed);
  if (tensor.strides.rank() != tensor.shape.rank()) {
    fail(name, " has strides ", tensor.strides, "; expected one for each axis of ", tensor.shape);
  }
  double elements = 1;
  double reach = 0;
  bool empty = false;
  for (int axis = 0; axis < tensor.shape.rank(); ++axis) {
    const auto size = static_cast<double>(tensor.shape[axis]);
    if (size < 0) fail(name, " has shape ", tensor.shape, "; expected no negative size");
    empty = empty || size == 0;
    elements *= std::max(size, 1.0);
    if (size > 1) reach += size * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  if (elements > kMaxExtent || reach > kMaxExtent) {
    fail(name, " has shape ", tensor.shape, " and strides ", tensor.strides,
         "; expected it to span at most 2^56 elements");
  }
  if (empty) return;
  if (tensor.data == nullptr) fail(name, " has a null pointer; expected data for ", tensor.shape);
  const int64_t alignment = traits(tensor.dtype).bytes;
  if (reinterpret_cast<uintptr_t>(tensor.data) % alignment != 0) {
    fail(name, " is misaligned; expected an address that is a multiple of ", alignment);
  }
}

}  // namespace splitcore
