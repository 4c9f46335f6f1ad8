#pragma once

#include <array>

#include "attention/cpu/run_context.h"
#include "runtime/arena.h"

namespace splitcore {

// Consecutive keys of some KV heads, with the slots that hold them. The keys lie all in the shared
// prefix, or all in the sequence's own cache. The slots serve K, V and their scales alike.
struct KvSpan {
  const KvRows* source = nullptr;
  Range heads;
  int64_t first_key = 0;  // Keys are counted from the start of any shared prefix.
  SlotRuns slots;

  bool empty() const { return slots.count == 0 || heads.empty(); }
  Range keys() const { return {first_key, first_key + slots.count}; }

  // The span's first `count` keys or heads, and all but those.
  KvSpan first_keys(int count) const { return {source, heads, first_key, slots.first(count)}; }
  KvSpan after_keys(int count) const {
    return {source, heads, first_key + count, slots.after(count)};
  }
  KvSpan first_heads(int count) const {
    return {source, intersect(heads, {0, heads.begin + count}), first_key, slots};
  }
  KvSpan after_heads(int count) const {
    return {source, {heads.begin + count, heads.end}, first_key, slots};
  }
};

// Walks through a row block's keys one span at a time, and reads each page table entry once. It
// steps over the keys that a block mask hides from all of the block's rows.
//
// It stays one span ahead of the driver, so that the kernels can prefetch the next span while they
// compute the current one. Spans begin and end at the same keys whatever the paging, which batch
// invariance needs.
class KvCursor {
 public:
  struct Order {
    int keys_per_lookup;   // The most keys in a span.
    int heads_per_lookup;  // The most heads in a span.
  };

  KvCursor(Arena& arena, const Tiling& tiling);

  // Places the cursor before the first of `keys`. The cursor goes through all of the keys for the
  // block's first `heads_per_lookup` heads, then again for the next heads, and so on.
  void start(const RunContext& run, const RowBlock& block, const KeySet& keys, Order order);
  // Moves to the next span, and returns false if there is none.
  bool advance();

  // Both are valid until the next `advance`. `next` is empty at the last span.
  const KvSpan& current() const { return current_; }
  const KvSpan& next() const { return next_; }

 private:
  KvSpan look_up_next();

  // The current span's runs lie in one of these arrays, and the next span's in the other.
  std::array<SlotRun*, 2> runs_;
  KvSpan current_;
  KvSpan next_;

  const AttentionCall* call_ = nullptr;
  TokenAddressing own_tokens_;
  KeySet keys_;
  KeptKeys kept_;
  Order order_{};
  Range heads_left_;
  int64_t next_key_ = 0;
};

}  // namespace splitcore
