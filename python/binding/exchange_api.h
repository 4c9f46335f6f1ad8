#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <optional>

namespace splitcore::binding {

namespace nb = nanobind;

// The first fields of DLPack 1.x's C exchange API, a table of functions that an array type may
// offer. Viewing a PyTorch tensor through it takes a quarter of the time that a DLPack capsule
// takes.
struct ExchangeApi {
  // Returns an array's view, or nothing if the array has none. The view does not keep it alive.
  std::optional<nb::dlpack::dltensor> try_view(nb::handle array) const {
    if (nb::dlpack::dltensor tensor; view(array.ptr(), &tensor) == 0) return tensor;
    PyErr_Clear();
    return std::nullopt;
  }

  uint32_t major_version;
  uint32_t minor_version;
  const void* previous_api;
  std::array<void (*)(), 3> owning_functions;
  int (*view)(void* object, nb::dlpack::dltensor* tensor);
};

// Returns the exchange API of an array type, or null if it has no usable one.
inline const ExchangeApi* exchange_api_of(nb::handle type) {
  static const nb::handle kName = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, kName, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(capsule).data());
  return api->major_version == 1 && api->view != nullptr ? api : nullptr;
}

}  // namespace splitcore::binding
