#pragma once

#include <cstdint>
#include <string_view>

#include "splitcore/tensor.h"

namespace splitcore {

struct DTypeTraits {
  std::string_view name;
  int64_t bytes;
};

constexpr DTypeTraits traits(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return {"float32", 4};
    case DType::kFloat16:
      return {"float16", 2};
    case DType::kBFloat16:
      return {"bfloat16", 2};
    case DType::kFloat64:
      return {"float64", 8};
    case DType::kBool:
      return {"bool", 1};
  }
  return {"an unknown dtype", 1};
}

}  // namespace splitcore
