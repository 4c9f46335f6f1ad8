// The checks of a backward pass, and the call that has passed them.
#pragma once

#include <optional>
#include <vector>

#include "attention/call/attention_call.h"
#include "splitcore/gradients.h"

namespace splitcore {

// Two operands whose dot products the backward pass takes: one with a vector for each row, and one
// with a vector for each key. The pairs are (q, k), (d_out, v) and the two of `qk_extra`.
struct OperandPair {
  RowArray of_rows;
  RowArray of_keys;
  float scale;  // Multiplies the dot products, and so both gradients.
  // Each gradient is empty if it is not wanted. d_out never has one.
  std::optional<MutableRowArray> d_rows;
  std::optional<MutableRowArray> d_keys;

  int width() const { return static_cast<int>(of_rows.width); }
};

// The indices of `BackwardCall::pairs`.
enum PairIndex : uint8_t { kScorePair, kValuePair, kExtraPair, kMostPairs };

// A backward pass that has passed every check. It borrows all of its memory from the caller's
// arguments.
struct BackwardCall {
  AttentionCall forward;  // The call that is differentiated, without its outputs.
  RowArray out;
  std::optional<RowArray> out_residue;
  RowArray lse;
  std::optional<RowArray> d_lse;
  std::vector<OperandPair> pairs;  // kExtraPair is there only with `qk_extra`.
  std::optional<MutableRowArray> d_bias;
  std::optional<MutableRowArray> d_sinks;
  bool batch_invariant = false;
  bool has_all_keys = true;  // See `PrivateInputs` for this and for `out_residue`.

  const RowArray& d_out() const { return pairs[kValuePair].of_rows; }
};

// What the Python package can tell a backward pass, beyond the public arguments.
struct PrivateInputs {
  std::optional<TensorView> out_residue = {};  // See `AttentionCall::out_residue`.
  // False if k and v are only some of the keys that `out` and `lse` cover, as in ring attention.
  bool has_all_keys = true;
  const PartialBlocks* partial_blocks = nullptr;
};

BackwardCall check_backward(const Inputs& inputs, const PartialResult& result,
                            const OutputGradients& incoming, const Gradients& gradients,
                            const AttentionOptions& options, const PrivateInputs& more = {});

}  // namespace splitcore
