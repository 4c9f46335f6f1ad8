// The checks of a block mask.
#pragma once

#include "attention/call/attention_call.h"
#include "attention/call/call_memory.h"
#include "splitcore/plan.h"

namespace splitcore {

// A block size that is larger than any axis of a checked tensor. Larger sizes are cut down to it,
// so that no arithmetic on them overflows.
inline constexpr int64_t kWholeAxis = int64_t{1} << 56;

// Check `mask.blocks` and `mask.block_size`, if the mask has them. The call's sequences must have
// been checked.
void check_blocks(const Mask& mask, AttentionCall& call);
void check_blocks(const Problem& problem);

// Checks that blocks of this shape and size, such as a plan's, fit the call.
void check_blocks_fit(const Dims& shape, BlockSize size, AttentionCall& call);

// Checks the masks of partial blocks, and puts them in a call that has passed `check_blocks`.
void check_partial_blocks(const PartialBlocks& partial, CallMemory& memory, AttentionCall& call);

}  // namespace splitcore
