// Both checks take views that have passed check_tensor.
#pragma once

#include "core/check.h"

namespace splitcore {

// Refuses an output in which two indices may name the same element.
void check_distinct_elements(const Name& name, const TensorView& output);

// Refuses an output that shares a byte with `other`. Interleaved views of one buffer pass.
void check_disjoint(const Name& name, const TensorView& output, const Name& other_name,
                    const TensorView& other);

}  // namespace splitcore
