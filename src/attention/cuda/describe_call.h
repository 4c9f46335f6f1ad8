// A checked call as kernel arguments, less what points into the workspace.
#pragma once

#include "attention/call/attention_call.h"
#include "attention/cuda/attention_job.h"

namespace splitcore::cuda {

AttentionJob describe_attention(const AttentionCall& call);

// None if the host has checked all of the call.
std::optional<SequenceJob> describe_sequences(const AttentionCall& call);

// Of a row of partial totals.
int partial_width(int64_t v_width);

}  // namespace splitcore::cuda
