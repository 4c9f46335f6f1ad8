#pragma once

#include <span>
#include <string_view>

#include "attention/kernels/kernel_table.h"
#include "splitcore/tensor.h"

namespace splitcore {

// The tables that this CPU can run, the default first.
std::span<const KernelTable> usable_kernels();

// The default table, unless SPLITCORE_ISA or `use_kernels` names another.
const KernelTable& active_kernels();
void use_kernels(std::string_view name);
void use_kernels(const KernelTable& table);

// A base set with an extension's packed products.
constexpr KernelTable extended(KernelTable table, const char* name, const DotKernels& int8,
                               const DotKernels* bfloat16 = nullptr) {
  table.name = name;
  table.int8 = &int8;
  table.bfloat16 = bfloat16;
  return table;
}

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
