// Checks that an output does not overlap itself or another tensor. All views must have passed
// `check_tensor`.
#pragma once

#include "core/check.h"

namespace splitcore {

// Refuses an output in which two indices may name the same element. The test is cautious: each
// axis's stride must exceed the sum of (size - 1) * |stride| over the other axes whose strides are
// no larger.
void check_distinct_elements(const Name& name, const TensorView& output);

// Refuses an output that has a byte in common with `other`. Views that interleave in one buffer
// without touching the same bytes are accepted.
void check_disjoint(const Name& name, const TensorView& output, const Name& other_name,
                    const TensorView& other);

}  // namespace splitcore
