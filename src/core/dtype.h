#pragma once

#include <cstdint>
#include <string_view>

#include "core/host_device.h"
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
    case DType::kInt32:
      return {"int32", 4};
    case DType::kInt64:
      return {"int64", 8};
    case DType::kUInt8:
      return {"uint8", 1};
    case DType::kInt8:
      return {"int8", 1};
    case DType::kFloat8E4M3:
      return {"float8_e4m3fn", 1};
    case DType::kFloat8E5M2:
      return {"float8_e5m2", 1};
    case DType::kFloat8E8M0:
      return {"float8_e8m0fnu", 1};
    case DType::kInt4:
      return {"int4", 1};
    case DType::kFloat4E2M1:
      return {"float4_e2m1fn", 1};
    case DType::kInt4Pair:
      return {"int4_x2", 1};
    case DType::kFloat4E2M1Pair:
      return {"float4_e2m1fn_x2", 1};
  }
  return {"an unknown dtype", 1};
}

// True if each byte holds two 4-bit codes, the first in the low four bits.
SPLITCORE_HOST_DEVICE constexpr bool holds_pairs(DType dtype) {
  return dtype == DType::kInt4Pair || dtype == DType::kFloat4E2M1Pair;
}

}  // namespace splitcore
