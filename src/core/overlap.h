// Both checks take views that have passed check_tensor.
#pragma once

#include <string_view>

#include "splitcore/tensor.h"

namespace splitcore {

// Refuses an output in which two indices may name the same element.
void check_distinct_elements(std::string_view name, const TensorView& output);

// Refuses an output that shares a byte with `other`. Interleaved views of one buffer pass.
void check_disjoint(std::string_view name, const TensorView& output, std::string_view other_name,
                    const TensorView& other);

}  // namespace splitcore
