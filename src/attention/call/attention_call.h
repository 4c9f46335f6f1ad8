#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "attention/call/dropout.h"
#include "attention/call/partial_blocks.h"
#include "attention/geometry/sequence.h"
#include "core/pages.h"
#include "core/stored_rows.h"
#include "splitcore/attention.h"

namespace splitcore {

class AttentionHooks;

// Which slots hold each sequence's tokens. A call has one of these for queries and one for keys.
struct TokenSpans {
  Lengths lens;
  Lengths starts;
  int64_t capacity = 0;  // The slots that a sequence can have.
  // Lengths and starts in GPU memory, which only kernels can read. If both `gpu_lens` and `lens`
  // are set, `lens` holds a plan's lengths.
  const TensorView* gpu_lens = nullptr;
  const TensorView* gpu_starts = nullptr;
  // True if the lengths on the GPU may be below the planned lengths in `lens`.
  bool may_be_shorter = true;
  int64_t longest = std::numeric_limits<int64_t>::max();  // See `limit_gpu_lengths`.

  // True if the host cannot know the lengths. `length` then gives the most that kernels accept.
  bool is_known_only_on_gpu() const {
    return lens ? gpu_lens != nullptr && may_be_shorter
                : gpu_lens != nullptr || gpu_starts != nullptr;
  }
  // If the lengths are known only on the GPU, makes the kernels refuse any above `length`. Such a
  // length would index past the end of an array or a mask.
  void limit_gpu_lengths(int64_t length) {
    if (is_known_only_on_gpu()) longest = std::min(longest, length);
  }

  int64_t start(int64_t sequence) const { return starts ? (*starts)[sequence] : 0; }
  int64_t length(int64_t sequence) const {
    return std::min(lens ? (*lens)[sequence] : capacity - start(sequence), longest);
  }
};

// The keys and values of the sequences themselves, or those of their shared prefix.
struct KvRows {
  StoredRows k;
  std::optional<StoredRows> k_extra;  // The keys' part of `qk_extra`.
  StoredRows v;
};

// A call that has passed every check, in the form that the CPU and the GPU both run. It borrows all
// of its memory from the caller's arguments.
struct AttentionCall {
  Device device = Device::kCpu;
  std::optional<int> gpu;  // The GPU that holds the tensors, unless all of them are empty.
  // The dtype of the operands that are not quantised, if there are any.
  std::optional<DType> dtype;
  int64_t batch = 0;
  int64_t group = 1;    // Query heads for each KV head.
  bool varlen = false;  // True in layout "thd", where the sequences lie end to end.
  TokenSpans queries;
  TokenSpans keys;  // The sequences' own keys, without the shared prefix.
  // The length of the shared prefix. Its keys come first in every band and mask.
  int64_t shared_keys = 0;
  // The mask's `keep` and `tree` are not read from here, but from the fields below.
  const Mask* mask = nullptr;
  float scale = 1;
  std::optional<float> softcap;
  Compute compute = Compute::kExact;
  std::optional<CheckedDropout> dropout;
  std::optional<Format> kv_format;

  StoredRows q;
  std::optional<StoredRows> q_extra;
  KvRows own;
  std::optional<PageTable> pages;
  std::optional<KvRows> shared;
  MutableRowArray out;
  std::optional<MutableRowArray> lse;
  // What the rounding of `out` took from each element, for the backward pass. Only the CPU has it.
  std::optional<MutableRowArray> out_residue;

  // Each of these three has a row for each query, with an element for each key.
  std::optional<RowArray> bias;
  std::optional<RowArray> keep;
  std::optional<RowArray> tree;
  std::optional<PartialRowArrays> partial_blocks;
  // These two have one element for each sequence and query head.
  std::optional<RowArray> alibi_slopes;
  std::optional<RowArray> sinks;
  const AttentionHooks* hooks = nullptr;  // Null in every public call.

  int64_t qk_width() const { return q.data.width + (q_extra ? q_extra->data.width : 0); }
  Band band(int64_t sequence) const {
    return {*mask, sequence, queries.length(sequence), shared_keys + keys.length(sequence)};
  }
  DenseMaskIndex dense_mask_index() const {
    return {.by_slot = !varlen && !pages, .shared_keys = static_cast<int32_t>(shared_keys)};
  }
  bool has_no_rows() const { return out.batch == 0 || out.tokens == 0; }
};

}  // namespace splitcore
