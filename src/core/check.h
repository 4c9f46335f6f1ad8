// Argument checks. Each message names the argument, what was given and what was expected.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <sstream>
#include <string_view>

#include "splitcore/error.h"
#include "splitcore/tensor.h"

namespace splitcore {

std::ostream& operator<<(std::ostream& stream, DType dtype);
std::ostream& operator<<(std::ostream& stream, Layout layout);
std::ostream& operator<<(std::ostream& stream, const Dims& dims);

template <class Exception = Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Exception(message.str());
}

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kComputeDTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};

void check_between(std::string_view name, int64_t value, int64_t lowest, int64_t highest);
void check_dtype(std::string_view name, DType dtype, DTypes allowed);
void check_shape(std::string_view name, const Dims& shape, const Dims& expected);

// After this, the view is aligned CPU memory whose byte offsets all fit in 64 bits.
void check_tensor(std::string_view name, const TensorView& tensor, DTypes allowed);

}  // namespace splitcore
