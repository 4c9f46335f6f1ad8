// Turns a checked call into kernel arguments. The fields that come from the plan or point into the
// workspace are left for `run_attention` to set.
#pragma once

#include "attention/call/attention_call.h"
#include "attention/cuda/attention_job.h"

namespace splitcore::cuda {

AttentionJob describe_attention(const AttentionCall& call);

// Returns nothing if the GPU holds no page table, lengths or starts for a kernel to check.
std::optional<SequenceJob> describe_sequences(const AttentionCall& call);

// The width of a partial result's accumulator: V's width, rounded up to whole 16-byte vectors.
int partial_width(int64_t v_width);

}  // namespace splitcore::cuda
