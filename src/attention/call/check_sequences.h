#pragma once

#include "attention/call/attention_call.h"
#include "attention/call/call_memory.h"

namespace splitcore {

// A plan's lengths. They are the defaults for lengths that a run leaves out, and the upper limits
// for lengths in GPU memory.
struct PlannedLengths {
  Lengths q_lens;
  Lengths kv_lens;
};

// Checks the lengths, starts and pages against the call's operands, and puts them in the call.
// Values in GPU memory are left for a kernel to check.
void check_sequences(const Inputs& inputs, const Sequences& sequences, PlannedLengths planned,
                     CallMemory& memory, AttentionCall& call);

int64_t longest_length(const TokenSpans& spans, int64_t batch);

}  // namespace splitcore
