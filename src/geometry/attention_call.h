#pragma once

#include <cstdint>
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

  int64_t start(int64_t sequence) const { return starts ? (*starts)[sequence] : 0; }
  int64_t length(int64_t sequence) const {
    return lens ? (*lens)[sequence] : capacity - start(sequence);
  }
};

struct KvRows {
  StoredRows k;
  std::optional<StoredRows> k_extra;
  StoredRows v;
};

// A call that has passed every check. It borrows all of its memory.
struct AttentionCall {
  int64_t batch = 0;
  int64_t group = 1;
  bool packed = false;
  TokenSpans queries;
  TokenSpans keys;          // Without the shared prefix ...
  int64_t shared_keys = 0;  // ... which comes first in a band and in a mask.
  const Mask* mask = nullptr;
  float scale = 1;
  std::optional<float> softcap;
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

  int64_t qk_width() const { return q.data.width + (q_extra ? q_extra->data.width : 0); }
  Band band(int64_t sequence) const {
    return {*mask, sequence, queries.length(sequence), shared_keys + keys.length(sequence)};
  }
};

}  // namespace splitcore
