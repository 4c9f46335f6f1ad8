#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "splitcore/executor.h"
#include "splitcore/mask.h"
#include "splitcore/quantized.h"
#include "splitcore/tensor.h"

namespace splitcore {

/// One integer for each sequence, borrowed for the length of the call.
using Lengths = std::optional<std::span<const int64_t>>;

/// Keys and values of batch 1 that stand before every sequence's own. With `QkExtra`, `k` holds
/// both parts of each key, side by side.
struct SharedPrefix {
  Operand k;
  Operand v;
};

/// A second part of the dot product, such as MLA's rotated part. `k` may have a single head.
struct QkExtra {
  Operand q;
  Operand k;
};

struct Inputs {
  Operand q;
  Operand k;
  Operand v;
  Layout layout = Layout::kBhsd;
  /// int32 or int64 [batch, pages]. With it, the batch axis of k and v counts pages and their token
  /// axis is the slot in a page; for kThd they are [pages, slots, heads, width].
  std::optional<TensorView> page_table = {};
  std::optional<SharedPrefix> shared_prefix = {};
  std::optional<QkExtra> qk_extra = {};
};

struct Outputs {
  /// Shaped as `output_shape` says; of the inputs' dtype, or float32.
  MutableTensorView out;
  /// float32, shaped like `out` without its last axis: the log of the softmax denominator.
  std::optional<MutableTensorView> lse = {};
};

/// Lengths in the memory of the call's GPU: int32 or int64, [batch] or [batch, 1]. The kernels read
/// and check them, and a bad one gives its sequence NaN rows.
struct GpuSequences {
  std::optional<TensorView> q_lens = {};
  std::optional<TensorView> kv_lens = {};
  std::optional<TensorView> q_starts = {};
  std::optional<TensorView> kv_starts = {};
};

/// The part of each sequence that is in use. By default all of it; kThd needs both lengths.
struct Sequences {
  Lengths q_lens = {};
  Lengths kv_lens = {};
  /// The first slot in use, for left padding.
  Lengths q_starts = {};
  Lengths kv_starts = {};
  /// Each in place of its namesake above.
  GpuSequences on_gpu = {};
};

enum class Compute : uint8_t {
  kExact,
  /// Faster and approximate: long runs of queries take their products on 8- and 16-bit integers.
  kInt8,
};

/// score = softcap * tanh(scale * q.k / softcap) + bias - alibi_slope * |p - j|
struct Scoring {
  /// By default 1 / sqrt(length of the dot product).
  std::optional<float> scale = {};
  /// Broadcasts to [batch, q_heads, queries, keys]. Minus infinity hides a key.
  std::optional<TensorView> bias = {};
  std::optional<float> softcap = {};
  /// [q_heads] or [batch, q_heads].
  std::optional<TensorView> alibi_slopes = {};
  /// [q_heads]: the exponential of each joins its head's denominators.
  std::optional<TensorView> sinks = {};
  Compute compute = Compute::kExact;
};

struct AttentionOptions {
  Sequences sequences = {};
  Mask mask = {};
  Scoring scoring = {};
  /// Makes a sequence's bits independent of the batch, the paging and the thread count.
  bool batch_invariant = false;
  /// By default the built-in OpenMP executor.
  Executor* executor = nullptr;
  CudaStream stream = nullptr;
};

/// q's shape with v's width.
Dims output_shape(const Inputs& inputs);

/// out = softmax(scores) v, without storing the scores. Throws `Error` on bad input.
/// With CUDA tensors it returns as soon as the work is queued.
void attention(const Inputs& inputs, const Outputs& outputs, const AttentionOptions& options = {});

/// A result of `attention` over some of the keys.
struct PartialResult {
  TensorView out;
  TensorView lse;
};

/// Joins results over disjoint sets of keys into the result over all of them.
void merge(std::span<const PartialResult> parts, const Outputs& outputs,
           Executor* executor = nullptr, CudaStream stream = nullptr);

}  // namespace splitcore
