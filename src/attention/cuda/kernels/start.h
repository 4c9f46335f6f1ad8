// The functions that queue attention's kernels. Each .cu file in this folder defines one.
#pragma once

#include "runtime/cuda/backend.h"

namespace splitcore::cuda {

void start_sequence_check(Launch launch, const SequenceJob& job);
void start_float16_attention(Launch launch, const AttentionJob& job);
void start_bfloat16_attention(Launch launch, const AttentionJob& job);
void start_plain_attention(Launch launch, const AttentionJob& job);
void start_row_finish(Launch launch, const AttentionJob& job);
void start_merge(Launch launch, const MergeJob& job);

}  // namespace splitcore::cuda
