#pragma once

#include "geometry/attention_call.h"

namespace splitcore {

struct PlannedLengths {
  Lengths q_lens;
  Lengths kv_lens;
};

// Checks the lengths, starts and pages against the call's operands, and puts them in the call. What
// lies on a GPU is left to its kernels.
void check_sequences(const Inputs& inputs, const Sequences& sequences, PlannedLengths planned,
                     AttentionCall& call);

int64_t longest_length(const TokenSpans& spans, int64_t batch);

}  // namespace splitcore
