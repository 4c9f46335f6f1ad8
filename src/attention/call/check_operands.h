#pragma once

#include "attention/call/attention_call.h"

namespace splitcore {

// Checks q, k, v, the shared prefix and `qk_extra`, each alone and against the others. Returns a
// call that holds them, which `check_options` completes.
AttentionCall check_operands(const Inputs& inputs);

// The shape of the result: q's shape with v's width.
Dims result_shape(const Inputs& inputs, const AttentionCall& call);

}  // namespace splitcore
