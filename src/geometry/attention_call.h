#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <optional>

#include "core/stored_rows.h"
#include "geometry/band.h"
#include "geometry/pages.h"
#include "splitcore/attention.h"

namespace splitcore {

// The tokens of each sequence that are in use, on the query side or the key side.
struct TokenSpans {
  Lengths lens;
  Lengths starts;
  int64_t capacity = 0;
  // Only kernels can read these. `lens`, if it is there beside them, is a plan's.
  const TensorView* gpu_lens = nullptr;
  const TensorView* gpu_starts = nullptr;
  bool may_be_shorter = true;  // Than `lens`, on the GPU.
  int64_t longest = std::numeric_limits<int64_t>::max();

  // Whether only the kernels know the lengths. `length` is then the most that they accept.
  bool is_open() const {
    return lens ? gpu_lens != nullptr && may_be_shorter
                : gpu_lens != nullptr || gpu_starts != nullptr;
  }
  // Keeps such lengths within an array that is indexed by position.
  void bound(int64_t length) {
    if (is_open()) longest = std::min(longest, length);
  }

  int64_t start(int64_t sequence) const { return starts ? (*starts)[sequence] : 0; }
  int64_t length(int64_t sequence) const {
    return std::min(lens ? (*lens)[sequence] : capacity - start(sequence), longest);
  }
};

struct KvRows {
  StoredRows k;
  std::optional<StoredRows> k_extra;
  StoredRows v;
};

// The checked form of `detail::Extras`.
struct CallExtras {
  // Rows are heads.
  struct Int8Output {
    RowArray scale;
    RowArray offset;
  };
  // `row_max` comes from an earlier run.
  struct WeightRounding {
    RowArray row_max;
    float scale;
  };

  float bias_scale = 1;
  std::optional<MutableRowArray> row_max = {};
  std::optional<MutableRowArray> row_sum = {};
  std::optional<Int8Output> int8_out = {};
  std::optional<WeightRounding> rounding = {};
};

// A call that has passed every check. It borrows all of its memory.
struct AttentionCall {
  Device device = Device::kCpu;
  std::optional<int> gpu;      // Which one, unless every tensor is empty.
  std::optional<DType> dtype;  // Of the operands that are not quantised.
  int64_t batch = 0;
  int64_t group = 1;
  bool packed = false;
  TokenSpans queries;
  TokenSpans keys;          // Without the shared prefix ...
  int64_t shared_keys = 0;  // ... which comes first in a band and in a mask.
  const Mask* mask = nullptr;
  float scale = 1;
  std::optional<float> softcap;
  Compute compute = Compute::kExact;
  std::optional<Format> kv_format;

  StoredRows q;
  std::optional<StoredRows> q_extra;
  KvRows own;
  std::optional<PageTable> pages;
  std::optional<KvRows> shared;
  MutableRowArray out;
  std::optional<MutableRowArray> lse;

  // Rows are queries and elements are keys.
  std::optional<RowArray> bias;
  std::optional<RowArray> keep;
  std::optional<RowArray> tree;
  // One element for each [batch, head].
  std::optional<RowArray> alibi_slopes;
  std::optional<RowArray> sinks;
  const CallExtras* extras = nullptr;  // Null in a public call.

  int64_t qk_width() const { return q.data.width + (q_extra ? q_extra->data.width : 0); }
  Band band(int64_t sequence) const {
    return {*mask, sequence, queries.length(sequence), shared_keys + keys.length(sequence)};
  }
  bool has_no_rows() const { return out.batch == 0 || out.tokens == 0; }
};

}  // namespace splitcore
