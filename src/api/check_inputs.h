#pragma once

#include "geometry/attention_call.h"
#include "splitcore/detail/extras.h"

namespace splitcore {

// Checks that the operands fit together, and puts them in the call.
void check_inputs(const Inputs& inputs, AttentionCall& call, detail::CacheForms forms = {});

// q's shape with v's width.
Dims result_shape(const Inputs& inputs, const AttentionCall& call);

}  // namespace splitcore
