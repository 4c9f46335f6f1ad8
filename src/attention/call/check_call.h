// The checks of an attention call. They run in two stages, so that a caller can allocate the output
// between them: `check_operands`, and then `check_options`. Neither allocates.
#pragma once

#include <optional>

#include "attention/call/call_memory.h"
#include "attention/call/check_operands.h"
#include "attention/call/check_sequences.h"

namespace splitcore {

// A mask's band, and the tensors to use with it. A run of a plan may bring tensors of its own.
struct MaskParts {
  MaskParts(const Mask& mask) : band(mask), tree(mask.tree), keep(mask.keep) {}
  MaskParts(const Mask& band, const std::optional<TensorView>& tree,
            const std::optional<TensorView>& keep)
      : band(band), tree(tree), keep(keep) {}

  const Mask& band;
  const std::optional<TensorView>& tree;
  const std::optional<TensorView>& keep;
};

struct CallOptions {
  const Sequences& sequences;
  MaskParts mask;
  const Scoring& scoring;
  PlannedLengths planned = {};
};

// Checks all that `check_operands` left, and completes the call that it began. `memory` must
// already have any outputs other than `outputs`.
void check_options(const Inputs& inputs, const Outputs& outputs, const CallOptions& options,
                   CallMemory& memory, AttentionCall& call);

}  // namespace splitcore
