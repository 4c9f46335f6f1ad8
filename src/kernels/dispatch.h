#pragma once

#include <span>
#include <string_view>

#include "kernels/kernel_table.h"
#include "splitcore/tensor.h"

namespace splitcore {

// The tables that this CPU can run, best first.
std::span<const KernelTable* const> usable_kernels();

// The best table, unless SPLITCORE_ISA or `use_kernels` names another.
const KernelTable& active_kernels();
void use_kernels(std::string_view name);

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
    default:
      return kFloat32Row;
  }
}

}  // namespace splitcore
