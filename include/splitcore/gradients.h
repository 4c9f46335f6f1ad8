// The backward passes of `attention` and `merge`, on the CPU. docs/gradients.md is the manual.
#pragma once

#include <optional>
#include <span>

#include "splitcore/attention.h"

namespace splitcore {

/// The gradients of a loss with respect to the `Outputs` of a call. Each has the shape and dtype of
/// its output.
struct OutputGradients {
  TensorView out;
  /// Leave it empty if the loss does not depend on the lse.
  std::optional<TensorView> lse = {};
};

/// The arrays that `attention_backward` writes. Each has the shape of its input, and that input's
/// dtype or float32. The caller allocates them, and they must overlap nothing. A gradient that is
/// left empty is not computed.
struct Gradients {
  std::optional<MutableTensorView> q = {};
  std::optional<MutableTensorView> k = {};
  std::optional<MutableTensorView> v = {};
  /// Summed over the axes along which the bias broadcasts.
  std::optional<MutableTensorView> bias = {};
  std::optional<MutableTensorView> sinks = {};
  std::optional<MutableTensorView> q_extra = {};
  std::optional<MutableTensorView> k_extra = {};
};

/// Computes the gradients of an attention call's inputs, without storing the score matrix. `result`
/// is what `attention` wrote for these inputs and options. Padding, hidden keys and rows that see
/// no key get exactly 0.
///
/// Throws `Error` on bad input, before anything is written. Pages, a shared prefix, quantised
/// operands, Compute::kInt8 and CUDA tensors have no gradient, and are refused.
void attention_backward(const Inputs& inputs, const PartialResult& result,
                        const OutputGradients& incoming, const Gradients& gradients,
                        const AttentionOptions& options = {});

/// Computes the gradients of the parts of a `merge`. `gradients` has an entry for each part, whose
/// `out` and `lse` receive the gradients of that part's. A row that saw no key in a part gets 0.
void merge_backward(std::span<const PartialResult> parts, const OutputGradients& incoming,
                    std::span<const Outputs> gradients, Executor* executor = nullptr);

}  // namespace splitcore
