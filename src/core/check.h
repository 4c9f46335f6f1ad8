// Argument checks. Each message names the argument, what was given and what was expected.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <sstream>
#include <string>
#include <string_view>

#include "splitcore/error.h"
#include "splitcore/quantized.h"

namespace splitcore {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Device device);
std::ostream& operator<<(std::ostream& stream, Layout layout);
std::ostream& operator<<(std::ostream& stream, Format format);
// The format's name, or "none" if there is no format.
std::string_view name_of(std::optional<Format> format);
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

// Throws an `Exception` whose message is the parts, printed one after another.
template <class Exception = Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Exception(message.str());
}

using DTypes = std::initializer_list<DType>;
// The dtypes that unquantised operands and outputs may have.
inline constexpr DTypes kComputeDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

// The dtypes that scales, offsets, biases and other terms of the score may have.
inline constexpr DTypes kFloatDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                        DType::kFloat64};

// An argument's name in an error message, such as "k", or the name of one of its parts, such as
// "k.scale". It borrows the strings.
struct Name {
  Name(const char* argument) : argument(argument) {}
  Name(std::string_view argument, std::string_view part = {}) : argument(argument), part(part) {}

  std::string_view argument;
  std::string_view part;
};

inline std::ostream& operator<<(std::ostream& stream, const Name& name) {
  return stream << name.argument << (name.part.empty() ? "" : ".") << name.part;
}

// The name of a list's entry, such as "out[2]".
inline std::string entry_name(std::string_view list, size_t index) {
  return std::string(list).append("[").append(std::to_string(index)).append("]");
}

inline Dims without_last_axis(const Dims& shape) {
  return Dims(std::span(shape.begin(), shape.end() - 1));
}

// Checks that lowest <= value <= highest.
void check_between(const Name& name, int64_t value, int64_t lowest, int64_t highest);
void check_dtype(const Name& name, DType dtype, DTypes allowed);
void check_shape(const Name& name, const Dims& shape, const Dims& expected);

// Checks a view's dtype, shape, strides and pointer. Afterwards all of its byte offsets are known
// to fit in 64 bits and, unless it is empty, its pointer is aligned and not null.
void check_tensor(const Name& name, const TensorView& tensor, DTypes allowed);

}  // namespace splitcore
