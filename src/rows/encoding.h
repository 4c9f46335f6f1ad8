#pragma once

#include "rows/kernel_table.h"
#include "splitcore/tensor.h"

namespace splitcore {

// The index of a dtype's kernels in the kernel tables.
constexpr Encoding encoding_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return kFloat16Row;
    case DType::kBFloat16:
      return kBFloat16Row;
    case DType::kFloat64:
      return kFloat64Row;
    case DType::kBool:
      return kBoolRow;
    case DType::kInt8:
      return kInt8Row;
    case DType::kFloat8E4M3:
      return kFloat8E4M3Row;
    case DType::kFloat8E5M2:
      return kFloat8E5M2Row;
    case DType::kFloat8E8M0:
      return kFloat8E8M0Row;
    case DType::kInt4:
      return kInt4Row;
    case DType::kFloat4E2M1:
      return kFloat4Row;
    case DType::kInt4Pair:
      return kInt4PairRow;
    case DType::kFloat4E2M1Pair:
      return kFloat4PairRow;
    default:
      return kFloat32Row;
  }
}

}  // namespace splitcore
