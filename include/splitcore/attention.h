#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "splitcore/executor.h"
#include "splitcore/mask.h"
#include "splitcore/tensor.h"

namespace splitcore {

/// One integer for each sequence, borrowed for the length of the call.
using Lengths = std::optional<std::span<const int64_t>>;

struct Inputs {
  TensorView q;
  TensorView k;
  TensorView v;
  Layout layout = Layout::kBhsd;
};

struct Outputs {
  /// Shaped as `output_shape` says; of q's dtype, or float32.
  MutableTensorView out;
  /// float32, shaped like `out` without its last axis: the log of the softmax denominator.
  std::optional<MutableTensorView> lse = {};
};

/// The part of each sequence that is in use. By default all of it; kThd needs both lengths.
struct Sequences {
  Lengths q_lens = {};
  Lengths kv_lens = {};
};

/// score = scale * q.k + bias
struct Scoring {
  /// By default 1 / sqrt(length of the dot product).
  std::optional<float> scale = {};
  /// Broadcasts to [batch, q_heads, queries, keys]. Minus infinity hides a key.
  std::optional<TensorView> bias = {};
};

struct AttentionOptions {
  Sequences sequences = {};
  Mask mask = {};
  Scoring scoring = {};
  /// By default the built-in OpenMP executor.
  Executor* executor = nullptr;
};

/// q's shape with v's width.
Dims output_shape(const Inputs& inputs);

/// out = softmax(scores) v, without storing the scores. Throws `Error` on bad input.
void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options = {});

/// A result of `attention` over some of the keys.
struct PartialResult {
  TensorView out;
  TensorView lse;
};

/// Joins results over disjoint sets of keys into the result over all of them.
void merge(std::span<const PartialResult> parts, const Outputs& outputs,
           Executor* executor = nullptr);

}  // namespace splitcore
