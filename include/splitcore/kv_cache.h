#pragma once

#include <optional>
#include <span>

#include "splitcore/attention.h"

namespace splitcore {

/// Arrays [batch or pages, ...] in the call's layout. For kThd they are [.., slots, heads, width].
struct KvCache {
  MutableOperand k;
  MutableOperand v;
  /// int32 or int64 [batch, pages]. With it, k and v are pools of pages.
  std::optional<TensorView> page_table = {};
};

struct NewTokens {
  TensorView k;
  TensorView v;
  /// The position of each sequence's first new token.
  std::span<const int64_t> starts;
  /// By default every token; kThd needs them.
  Lengths lens = {};
  Layout layout = Layout::kBhsd;
};

/// Stores the tokens, converting them to the cache's dtype or format. Scales that belong to one
/// token are chosen and stored too; others are used as they are. A refused call writes nothing.
void write_kv(const KvCache& cache, const NewTokens& tokens, Executor* executor = nullptr);

}  // namespace splitcore
