// The checks of an attention call. They run in two stages, so that a caller can allocate the output
// between them: `check_operands`, and then `check_options`. Neither allocates.
#pragma once

#include <optional>

#include "attention/call/call_memory.h"
#include "attention/call/check_operands.h"
#include "attention/call/check_sequences.h"

namespace splitcore {

// The parts of a call's mask. The tensors are separate from the band because a run of a plan may
// replace the planned tensors with its own.
struct MaskParts {
  MaskParts(const Mask& mask, const PartialBlocks* partial_blocks = nullptr)
      : band(mask), tree(mask.tree), keep(mask.keep), partial_blocks(partial_blocks) {}
  MaskParts(const Mask& band, const std::optional<TensorView>& tree,
            const std::optional<TensorView>& keep)
      : band(band), tree(tree), keep(keep) {}

  const Mask& band;  // It has the blocks too, unless a plan has taken them.
  const std::optional<TensorView>& tree;
  const std::optional<TensorView>& keep;
  const PartialBlocks* partial_blocks = nullptr;
};

struct CallOptions {
  const Sequences& sequences;
  MaskParts mask;
  const Scoring& scoring;
  PlannedLengths planned = {};
};

// Checks the arguments that `check_operands` did not, and completes the call that it returned. Any
// outputs other than `outputs`, such as a workspace, must already have been added to `memory`.
void check_options(const Inputs& inputs, const Outputs& outputs, const CallOptions& options,
                   CallMemory& memory, AttentionCall& call);

// The same without the outputs, for a backward pass, which has others.
void check_input_options(const Inputs& inputs, const CallOptions& options, CallMemory& memory,
                         AttentionCall& call);

}  // namespace splitcore
